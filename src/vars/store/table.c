/* An open-addressing hash table from ids to rows. */
#include "vars/store/table.h"

#include "base/error.h"
#include "os/memory.h"
#include "vars/protocol/hash.h"

#include <sys/mman.h>

enum { PREFETCH_DISTANCE = 32, MIN_BUCKET_COUNT = 64, ROWS_PER_PROGRESS_REPORT = 1 << 20 };
enum { WIDENED_ROWS_PER_PROGRESS_REPORT = 1 << 10 }; /* a row can have megabytes */
constexpr size_t ROW_COUNT_MAX = INT32_MAX;

static size_t get_stride(size_t row_size)
{
    return sizeof(int64_t) + roundup(row_size, sizeof(int64_t));
}

void table_init(struct table *table, size_t row_size, struct budget *budget,
                progress_callback *on_progress)
{
    *table = (struct table){budget, on_progress, get_stride(row_size)};
}

/* The rows and the buckets each end in a page that is only partly used. */
static size_t get_mapping_overhead()
{
    return 2 * (size_t)getpagesize();
}

static void *resize_mapping(void *memory, size_t old_size, size_t size)
{
    void *resized = grow_pages(memory, old_size, size);
    if (!resized)
        return fail_null("cannot grow a table to %zu bytes: %m", size);
    if (size >= 2 * HUGE_PAGE_SIZE)
        prefer_huge_pages(resized, size);
    return resized;
}

void table_clear(struct table *table)
{
    if (!table->rows)
        return;
    size_t index_size = table->bucket_count * sizeof(uint32_t);
    munmap(table->rows, table->mapped_size);
    if (table->buckets)
        munmap(table->buckets, index_size);
    budget_release(table->budget,
                   table->row_count * table->stride + index_size + get_mapping_overhead());
    *table = (struct table){table->budget, table->on_progress, table->stride};
}

/*
 * A bucket has a row's index plus one in its low bits, and a tag from the id's hash in the others,
 * so a collision seldom requires reading the wrong row.
 */
struct probe {
    uint32_t bucket, tag, mask;
};

static inline struct probe start_probe(const struct table *table, int64_t id)
{
    uint64_t hash = hash_u64((uint64_t)id);
    uint32_t mask = (uint32_t)(table->bucket_count - 1);
    return (struct probe){(uint32_t)hash & mask, (uint32_t)(hash >> 32) & ~mask, mask};
}

/* Advances to the next bucket with the tag and returns its row, or NO_ROW at an empty bucket. */
static inline int64_t find_next_candidate(const struct table *table, struct probe *probe)
{
    uint32_t entry;
    while ((entry = table->buckets[probe->bucket]) && (entry & ~probe->mask) != probe->tag)
        probe->bucket = (probe->bucket + 1) & probe->mask;
    return (int64_t)(entry & probe->mask) - 1;
}

static int64_t find_row(const struct table *table, int64_t id)
{
    struct probe probe = start_probe(table, id);
    int64_t index;
    while ((index = find_next_candidate(table, &probe)) != NO_ROW &&
           table_get_id(table, index) != id)
        probe.bucket = (probe.bucket + 1) & probe.mask;
    return index;
}

static void insert_into_index(struct table *table, size_t index)
{
    struct probe probe = start_probe(table, table_get_id(table, (int64_t)index));
    while (table->buckets[probe.bucket])
        probe.bucket = (probe.bucket + 1) & probe.mask;
    table->buckets[probe.bucket] = probe.tag | ((uint32_t)index + 1);
}

void table_prefetch_bucket(const struct table *table, int64_t id)
{
    __builtin_prefetch(&table->buckets[start_probe(table, id).bucket]);
}

static void rebuild_index(struct table *table)
{
    memset(table->buckets, 0, table->bucket_count * sizeof(uint32_t));
    for (size_t index = 0; index < table->row_count; index++) {
        size_t later_index = MIN(index + PREFETCH_DISTANCE, table->row_count - 1);
        int64_t later_id = table_get_id(table, (int64_t)later_index);
        __builtin_prefetch(&table->buckets[start_probe(table, later_id).bucket]);
        insert_into_index(table, index);
        if ((index + 1) % ROWS_PER_PROGRESS_REPORT == 0 && table->on_progress)
            table->on_progress();
    }
}

static size_t get_needed_bucket_count(const struct table *table)
{
    size_t bucket_count = MIN_BUCKET_COUNT;
    while (table->row_count + table->reserved_row_count > bucket_count / 4 * 3)
        bucket_count *= 2;
    return bucket_count;
}

static int resize_index(struct table *table, size_t bucket_count)
{
    size_t old_size = table->bucket_count * sizeof(uint32_t),
           size = bucket_count * sizeof(uint32_t);
    size_t growth = size - MIN(old_size, size);
    if (growth > 0 && budget_reserve(table->budget, growth) < 0)
        return -1;
    uint32_t *buckets = resize_mapping(table->buckets, old_size, size);
    budget_release(table->budget, buckets ? old_size + growth - size : growth);
    if (!buckets)
        return -1;
    table->buckets = buckets;
    table->bucket_count = bucket_count;
    rebuild_index(table);
    return 0;
}

static int grow_row_mapping(struct table *table, size_t row_count)
{
    size_t overhead = table->rows ? 0 : get_mapping_overhead();
    if (overhead > 0 && budget_reserve(table->budget, overhead) < 0)
        return -1;
    /* The kernel preserves huge pages only in a mapping whose size is a multiple of theirs. */
    size_t size = 2 * row_count * table->stride;
    size = size < HUGE_PAGE_SIZE ? size : roundup(size, HUGE_PAGE_SIZE);
    char *rows = resize_mapping(table->rows, table->mapped_size, size);
    if (!rows) {
        budget_release(table->budget, overhead);
        return -1;
    }
    table->rows = rows;
    table->mapped_size = size;
    return 0;
}

static int allocate_rows(struct table *table, size_t added_count)
{
    size_t row_count = table->row_count + table->reserved_row_count + added_count;
    if (row_count > MIN(ROW_COUNT_MAX, SIZE_MAX / 4 / table->stride))
        return fail("a shard holds at most %zu rows of a table", ROW_COUNT_MAX);
    if (row_count > table->mapped_size / table->stride && grow_row_mapping(table, row_count) < 0)
        return -1;
    return budget_reserve(table->budget, added_count * table->stride);
}

static size_t get_widening_cost(const struct table *table, size_t row_size)
{
    return (table->row_count + table->reserved_row_count) * (get_stride(row_size) - table->stride);
}

int table_check_widening(const struct table *table, size_t row_size)
{
    size_t cost = get_widening_cost(table, row_size);
    if (budget_reserve(table->budget, cost) < 0)
        return -1;
    budget_release(table->budget, cost);
    return 0;
}

int table_widen_rows(struct table *table, size_t row_size)
{
    size_t old_stride = table->stride, cost = get_widening_cost(table, row_size);
    size_t row_count = table->row_count + table->reserved_row_count;
    table->stride = get_stride(row_size);
    if (row_count > table->mapped_size / table->stride && grow_row_mapping(table, row_count) < 0) {
        table->stride = old_stride;
        return -1;
    }
    table->budget->used += cost;
    for (size_t index = cost > 0 ? table->row_count : 0; index-- > 0;) {
        char *row = table->rows + index * table->stride;
        memmove(row, table->rows + index * old_stride, old_stride);
        memset(row + old_stride, 0, table->stride - old_stride);
        if (index % WIDENED_ROWS_PER_PROGRESS_REPORT == 0 && table->on_progress)
            table->on_progress();
    }
    return 0;
}

int table_build_index(struct table *table)
{
    size_t bucket_count = get_needed_bucket_count(table);
    return table->rows && bucket_count > table->bucket_count ? resize_index(table, bucket_count)
                                                             : 0;
}

int table_reserve_rows(struct table *table, size_t row_count)
{
    if (row_count == 0)
        return 0;
    if (allocate_rows(table, row_count) < 0)
        return -1;
    table->reserved_row_count += row_count;
    if (table_build_index(table) == 0)
        return 0;
    table_release_rows(table, row_count);
    return -1;
}

void table_release_rows(struct table *table, size_t row_count)
{
    table->reserved_row_count -= row_count;
    budget_release(table->budget, row_count * table->stride);
}

void table_shrink_index(struct table *table)
{
    size_t bucket_count = get_needed_bucket_count(table);
    if (bucket_count < table->bucket_count)
        resize_index(table, bucket_count);
}

/* Makes three passes, so that the cache misses of many lookups overlap. */
void table_find_rows(const struct table *table, const int64_t *ids, size_t count, int64_t *indices)
{
    struct probe probes[TABLE_BATCH_SIZE];
    for (size_t i = 0; i < count; i++)
        indices[i] = NO_ROW;
    if (table->row_count == 0)
        return;
    for (size_t i = 0; i < count; i++) {
        probes[i] = start_probe(table, ids[i]);
        __builtin_prefetch(&table->buckets[probes[i].bucket]);
    }
    for (size_t i = 0; i < count; i++)
        if ((indices[i] = find_next_candidate(table, &probes[i])) != NO_ROW)
            table_prefetch_row(table, indices[i]);
    for (size_t i = 0; i < count; i++)
        if (indices[i] != NO_ROW && table_get_id(table, indices[i]) != ids[i])
            indices[i] = find_row(table, ids[i]);
}

int64_t table_add_row(struct table *table, int64_t id)
{
    int64_t index = find_row(table, id);
    if (index != NO_ROW)
        return index;
    char *row = table->rows + table->row_count * table->stride;
    memset(row, 0, table->stride);
    memcpy(row, &id, sizeof id);
    insert_into_index(table, table->row_count);
    table->reserved_row_count--;
    return (int64_t)table->row_count++;
}

int table_append_rows(struct table *table, const char *rows, size_t row_count)
{
    if (row_count == 0)
        return 0;
    if (allocate_rows(table, row_count) < 0)
        return -1;
    memcpy(table->rows + table->row_count * table->stride, rows, row_count * table->stride);
    table->row_count += row_count;
    return 0;
}
