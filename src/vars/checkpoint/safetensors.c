/* Lays out the tensors from the checkpoints' records, and then copies their contents. */
#include "vars/checkpoint/safetensors.h"

#include "base/error.h"
#include "base/text.h"
#include "os/writeback.h"
#include "vars/checkpoint/reader.h"

static const char METADATA_KEY[] = "__metadata__";

enum tensor_kind { TENSOR_DENSE, TENSOR_IDS, TENSOR_ROWS };

struct tensor {
    char *name;
    enum tensor_kind kind;
    DLDataType dtype;
    struct shape item_shape; /* an item is a dense variable, an id or a row */
    size_t item_size;
    int64_t item_count;
    bool is_sharded;
    int64_t offset; /* of the next byte to write, from the end of the header */
    UT_hash_handle hh;
};

/* How many shards have a separate variable of one name. */
struct name_count {
    char *name;
    size_t count;
    UT_hash_handle hh;
};

struct export {
    const struct catalog *catalog;
    const struct state *state;
    int fd;
    int64_t data_start; /* the end of the header */
    struct name_count *name_counts;
    struct tensor *tensors;
};

static void clear_export(struct export *export)
{
    struct name_count *name_count = export->name_counts, *next_name_count;
    HASH_CLEAR(hh, export->name_counts);
    for (; name_count; name_count = next_name_count) {
        next_name_count = name_count->hh.next;
        free(name_count->name);
        free(name_count);
    }
    struct tensor *tensor = export->tensors, *next_tensor;
    HASH_CLEAR(hh, export->tensors);
    for (; tensor; tensor = next_tensor) {
        next_tensor = tensor->hh.next;
        free(tensor->name);
        free(tensor);
    }
}

#define AUTO_EXPORT __attribute__((cleanup(clear_export))) struct export

static int visit_variables(struct export *export,
                           int (*visit)(struct export *, struct checkpoint_reader *),
                           bool reads_contents)
{
    for (int64_t shard = 0; shard < export->state->shard_count; shard++) {
        AUTO_CHECKPOINT_READER reader;
        int status = checkpoint_reader_open(
            &reader, catalog_find_data(export->catalog, export->state, shard), export->state,
            reads_contents, nullptr);
        while (status >= 0 && (status = checkpoint_reader_advance(&reader)) > 0)
            status = visit(export, &reader);
        if (status < 0)
            return -1;
    }
    return 0;
}

static bool is_sharded(const struct variable *variable)
{
    return variable->spec.is_table && !variable->is_pinned;
}

static struct name_count *get_name_count(struct export *export, const struct variable *variable)
{
    AUTO_FREE char *name = escape_text(variable->name);
    struct name_count *name_count;
    HASH_FIND_STR(export->name_counts, name, name_count);
    if (!name_count) {
        name_count = NEW(struct name_count);
        name_count->name = copy_string(name);
        HASH_ADD_STR(export->name_counts, name, name_count);
    }
    return name_count;
}

static int count_name(struct export *export, struct checkpoint_reader *reader)
{
    get_name_count(export, reader->variable)->count += !is_sharded(reader->variable);
    return 0;
}

static char *format_tensor_name(struct export *export, const struct checkpoint_reader *reader,
                                enum tensor_kind kind)
{
    static const char *const suffixes[] = {"", ".ids", ".rows"};
    const struct name_count *name_count = get_name_count(export, reader->variable);
    return name_count->count > 1
               ? format_string("%s@%zu%s", name_count->name, reader->shard_index, suffixes[kind])
               : format_string("%s%s", name_count->name, suffixes[kind]);
}

static struct tensor *find_tensor(struct export *export, const struct checkpoint_reader *reader,
                                  enum tensor_kind kind)
{
    AUTO_FREE char *name = format_tensor_name(export, reader, kind);
    struct tensor *tensor;
    HASH_FIND_STR(export->tensors, name, tensor);
    return tensor;
}

static int add_tensor(struct export *export, const struct checkpoint_reader *reader,
                      enum tensor_kind kind)
{
    const struct variable *variable = reader->variable;
    size_t item_size = kind == TENSOR_IDS ? sizeof(int64_t) : variable->size;
    AUTO_FREE char *name = format_tensor_name(export, reader, kind);
    struct tensor *tensor = find_tensor(export, reader, kind);
    if (string_equal(name, METADATA_KEY) ||
        (tensor && !(tensor->is_sharded && is_sharded(variable) && tensor->item_size == item_size)))
        return fail("two entries of the safetensors file would both be named '%s'", name);
    if (!tensor) {
        tensor = NEW(struct tensor);
        *tensor = (struct tensor){copy_string(name),
                                  kind,
                                  {kDLInt, 64, 1},
                                  .item_size = item_size,
                                  .is_sharded = is_sharded(variable)};
        if (kind != TENSOR_IDS) {
            tensor->dtype = variable->spec.dtype;
            tensor->item_shape = variable->spec.shape;
        }
        HASH_ADD_STR(export->tensors, name, tensor);
    }
    tensor->item_count += kind == TENSOR_DENSE ? 1 : (int64_t)reader->row_count;
    return 0;
}

static int add_tensors(struct export *export, struct checkpoint_reader *reader)
{
    if (!reader->variable->spec.is_table)
        return add_tensor(export, reader, TENSOR_DENSE);
    return add_tensor(export, reader, TENSOR_IDS) < 0 ? -1
                                                      : add_tensor(export, reader, TENSOR_ROWS);
}

/* Returns nullptr for a dtype that the format lacks, which is written as bytes. */
static char *format_dtype(DLDataType dtype)
{
    enum { BOOLEAN_CODE = 6 }; /* older DLPack headers have no name for it */
    int code = dtype.code, bits = dtype.bits;
    bool is_standard_size = bits == 8 || bits == 16 || bits == 32 || bits == 64;
    if (code == BOOLEAN_CODE && bits == 8)
        return copy_string("BOOL");
    const char *prefix = code == kDLInt && is_standard_size                 ? "I"
                         : code == kDLUInt && is_standard_size              ? "U"
                         : code == kDLFloat && is_standard_size && bits > 8 ? "F"
                         : code == kDLBfloat && bits == 16                  ? "BF"
                         : code == kDLComplex && bits == 64                 ? "C"
                                                                            : nullptr;
    return prefix ? format_string("%s%d", prefix, bits) : nullptr;
}

static int get_alignment(const struct tensor *tensor)
{
    AUTO_FREE char *dtype_name = format_dtype(tensor->dtype);
    return dtype_name ? tensor->dtype.bits / 8 : 1;
}

static json_t *create_header_entry(const struct tensor *tensor, int64_t end_offset)
{
    AUTO_FREE char *dtype_name = format_dtype(tensor->dtype);
    json_t *shape = json_array();
    if (tensor->kind != TENSOR_DENSE)
        json_array_append_new(shape, json_integer(tensor->item_count));
    for (size_t i = 0; i < tensor->item_shape.dimension_count; i++)
        json_array_append_new(shape, json_integer(tensor->item_shape.extents[i]));
    if (!dtype_name)
        json_array_append_new(shape, json_integer(tensor->dtype.bits / 8));
    return json_pack("{ss so s[II]}", "dtype", dtype_name ? dtype_name : "U8", "shape", shape,
                     "data_offsets", (json_int_t)tensor->offset, (json_int_t)end_offset);
}

/* Returns the header. The widest elements come first, so that every tensor is aligned. */
static json_t *lay_out_tensors(struct export *export)
{
    if (visit_variables(export, count_name, false) < 0 ||
        visit_variables(export, add_tensors, false) < 0)
        return nullptr;
    json_t *header = json_object();
    int64_t offset = 0;
    for (int alignment = 8; alignment > 0; alignment /= 2)
        for (struct tensor *tensor = export->tensors; tensor; tensor = tensor->hh.next)
            if (get_alignment(tensor) == alignment) {
                tensor->offset = offset;
                offset += tensor->item_count * (int64_t)tensor->item_size;
                json_object_set_new(header, tensor->name, create_header_entry(tensor, offset));
            }
    return header;
}

json_t *safetensors_create_header(const struct catalog *catalog, const struct state *state)
{
    AUTO_EXPORT export = {catalog, state};
    return lay_out_tensors(&export);
}

static int append_to_tensor(const struct export *export, struct tensor *tensor, const void *data,
                            size_t size)
{
    if (!tensor)
        return fail("a checkpoint file changed during the export");
    off_t offset = export->data_start + tensor->offset;
    tensor->offset += (int64_t)size;
    if (lseek(export->fd, offset, SEEK_SET) < 0 || write_all(export->fd, data, size) < 0)
        return fail("%m");
    start_writeback(export->fd, offset, size);
    return 0;
}

static int copy_table(struct export *export, struct checkpoint_reader *reader)
{
    struct tensor *id_tensor = find_tensor(export, reader, TENSOR_IDS);
    struct tensor *row_tensor = find_tensor(export, reader, TENSOR_ROWS);
    size_t stride = reader->variable->table.stride, row_size = reader->variable->size;
    AUTO_FREE int64_t *ids = nullptr;
    char *chunk;
    ssize_t size;
    while ((size = checkpoint_reader_read_chunk(reader, &chunk)) > 0) {
        size_t row_count = (size_t)size / stride;
        ids = check_allocation(reallocarray(ids, row_count, sizeof *ids));
        for (size_t i = 0; i < row_count; i++) {
            ids[i] = *(const int64_t *)(chunk + i * stride);
            memmove(chunk + i * row_size, chunk + i * stride + sizeof *ids, row_size);
        }
        if (append_to_tensor(export, id_tensor, ids, row_count * sizeof *ids) < 0 ||
            append_to_tensor(export, row_tensor, chunk, row_count * row_size) < 0)
            return -1;
    }
    return (int)size;
}

static int copy_variable(struct export *export, struct checkpoint_reader *reader)
{
    if (reader->variable->spec.is_table)
        return copy_table(export, reader);
    struct tensor *tensor = find_tensor(export, reader, TENSOR_DENSE);
    char *chunk;
    for (size_t remaining_size = reader->variable->size; remaining_size > 0;) {
        ssize_t chunk_size = checkpoint_reader_read_chunk(reader, &chunk);
        size_t value_size = MIN((size_t)chunk_size, remaining_size);
        if (chunk_size <= 0 || append_to_tensor(export, tensor, chunk, value_size) < 0)
            return -1;
        remaining_size -= value_size;
    }
    return 0;
}

int safetensors_write(int fd, const struct catalog *catalog, const struct state *state)
{
    AUTO_EXPORT export = {catalog, state, fd};
    json_auto_t *header = lay_out_tensors(&export);
    if (!header)
        return -1;
    AUTO_FREE char *step = format_string("%jd", (intmax_t)state->step);
    json_object_set_new(header, METADATA_KEY, json_pack("{ss}", "step", step));
    AUTO_FREE char *text = check_allocation(json_dumps(header, JSON_COMPACT));
    uint64_t header_size = roundup(strlen(text), sizeof header_size);
    AUTO_FREE char *padded_text = format_string("%-*s", (int)header_size, text);
    if (write_all(fd, &header_size, sizeof header_size) < 0 ||
        write_all(fd, padded_text, (size_t)header_size) < 0)
        return fail("%m");
    export.data_start = (int64_t)(sizeof header_size + header_size);
    return visit_variables(&export, copy_variable, true);
}
