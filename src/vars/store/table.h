/*
 * Rows by 64-bit id. They are contiguous and each is prefixed with its id, so a row's index never
 * changes and the array can be written to a file as it is. The hash index costs 5 to 11 bytes a
 * row.
 */
#pragma once

#include "vars/store/memory.h"

/* Called periodically during long operations, so that the process can send heartbeats. */
typedef void progress_callback();

struct table {
    struct budget *budget;
    progress_callback *on_progress; /* may be nullptr */
    size_t stride;                  /* the size of a row with its id */
    size_t row_count, reserved_row_count;
    char *rows;
    size_t mapped_size; /* of `rows` */
    uint32_t *buckets;
    size_t bucket_count;
};

constexpr int64_t NO_ROW = -1;

static inline char *table_get_row(const struct table *table, int64_t index)
{
    return table->rows + (size_t)index * table->stride + sizeof(int64_t);
}

static inline int64_t table_get_id(const struct table *table, int64_t index)
{
    return ((const int64_t *)table_get_row(table, index))[-1];
}

static inline __attribute__((always_inline)) void table_prefetch_row(const struct table *table,
                                                                     int64_t index)
{
    const char *start = table->rows + (size_t)index * table->stride;
    __builtin_prefetch(start);
    __builtin_prefetch(start + MIN(table->stride - 1, 64));
    if (table->stride > 64)
        __builtin_prefetch(start + MIN(table->stride - 1, 128));
}

void table_init(struct table *table, size_t row_size, struct budget *budget,
                progress_callback *on_progress);
/* Also accepts a table that is all zero. */
void table_clear(struct table *table);

enum { TABLE_BATCH_SIZE = 128 };
/* Stores the row index, or NO_ROW, of up to TABLE_BATCH_SIZE ids. */
void table_find_rows(const struct table *table, const int64_t *ids, size_t count, int64_t *indices);

/* Allocates memory, so that adding `row_count` rows cannot fail. */
int table_reserve_rows(struct table *table, size_t row_count);
void table_release_rows(struct table *table, size_t row_count);
/* Frees the buckets that only released rows needed. */
void table_shrink_index(struct table *table);
/* Returns the index of the id's row. A new row is last, is zero, and consumes a reservation. */
int64_t table_add_row(struct table *table, int64_t id);
/* A hint for an id that will soon be added. */
void table_prefetch_bucket(const struct table *table, int64_t id);

/* Fails if table_widen_rows() would exceed the memory limit. */
int table_check_widening(const struct table *table, size_t row_size);
/* Appends zeros to every row, whose index stays the same. This may exceed the memory limit. */
int table_widen_rows(struct table *table, size_t row_size);

/* Copies rows that have this table's layout. They are not found until table_build_index(). */
int table_append_rows(struct table *table, const char *rows, size_t row_count);
int table_build_index(struct table *table);
