/* Validates a caller's tensors and sequence offsets. */
#include "vars/client/tensor.h"

#include "base/error.h"

#include <stdckdint.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

enum { OFFSET_COUNT_MAX = 400000 }; /* so many fit in a header, whatever their values */
static_assert((int)RPCSTACK_DIMENSIONS_MAX == (int)VARS_DIMENSIONS_MAX &&
              (int)RPCSTACK_LEVELS_MAX == (int)VARS_LEVELS_MAX);

struct retained_offsets {
    char name[VARS_NAME_MAX + 1];
    struct sequence_offsets offsets;
    UT_hash_handle hh;
};

int describe_tensor(const DLTensor *tensor, struct request *request, struct iovec *contents)
{
    DLDataType dtype = tensor->dtype;
    if (tensor->device.device_type != kDLCPU && tensor->device.device_type != kDLCUDAHost)
        return fail("the tensor is not on the CPU, but on device type %d",
                    tensor->device.device_type);
    if (dtype.lanes != 1 || dtype.bits == 0 || dtype.bits % 8)
        return fail("the tensor's elements must have one lane of whole bytes, not %d of %d bits",
                    dtype.lanes, dtype.bits);
    if (tensor->ndim < 0 || tensor->ndim > VARS_DIMENSIONS_MAX)
        return fail("a tensor has at most %d dimensions, not %d", VARS_DIMENSIONS_MAX,
                    tensor->ndim);
    uint64_t element_count = 1;
    bool is_compact = true;
    for (int i = tensor->ndim - 1; i >= 0; i--) {
        int64_t extent = request->shape.extents[i] = tensor->shape[i];
        is_compact &=
            !tensor->strides || extent == 1 || tensor->strides[i] == (int64_t)element_count;
        if (extent < 0 || ckd_mul(&element_count, element_count, extent) ||
            element_count > MIN(VARS_PAYLOAD_MAX, SIZE_MAX) / (dtype.bits / 8))
            return fail("the tensor's extent %jd in dimension %d is negative, or exceeds the limit "
                        "of 256 GiB",
                        (intmax_t)extent, i);
    }
    if (!is_compact && element_count > 0)
        return fail("the tensor is not compact");
    request->dtype = dtype;
    request->shape.dimension_count = (size_t)tensor->ndim;
    *contents = (struct iovec){tensor->data ? (char *)tensor->data + tensor->byte_offset : nullptr,
                               (size_t)element_count * (dtype.bits / 8)};
    return 0;
}

static bool rises_from_zero_to(const int64_t *offsets, size_t count, int64_t last)
{
    bool is_valid = count > 0 && offsets[0] == 0 && offsets[count - 1] == last;
    for (size_t i = 1; i < count; i++)
        is_valid &= offsets[i] >= offsets[i - 1];
    return is_valid;
}

int describe_offsets(const rpcstack_var *variable, struct request *request)
{
    if (variable->levels < 0 || variable->levels > RPCSTACK_LEVELS_MAX)
        return fail("offsets have at most %d levels, not %d", RPCSTACK_LEVELS_MAX,
                    variable->levels);
    size_t total_count = 0;
    for (int level = 0; level < variable->levels; level++) {
        size_t count = variable->offset_counts[level];
        int64_t last = level + 1 < variable->levels
                           ? (int64_t)variable->offset_counts[level + 1] - 1
                       : variable->tensor.ndim ? variable->tensor.shape[0]
                                               : 0;
        if (count > OFFSET_COUNT_MAX || (total_count += count) > OFFSET_COUNT_MAX)
            return fail("a variable has at most %d offsets", OFFSET_COUNT_MAX);
        if (!rises_from_zero_to(variable->offsets[level], count, last))
            return fail("the offsets of level %d must rise from 0 to %jd", level, (intmax_t)last);
        request->offsets.levels[level] =
            (struct integer_list){(int64_t *)variable->offsets[level], count};
    }
    request->offsets.level_count = (size_t)variable->levels;
    return 0;
}

static struct retained_offsets *find_or_add_entry(rpcstack_vars *vars, const char *name)
{
    struct retained_offsets *entry;
    HASH_FIND_STR(vars->retained_offsets, name, entry);
    if (entry || !(entry = calloc(1, sizeof *entry)))
        return entry;
    strncpy(entry->name, name, VARS_NAME_MAX);
    HASH_ADD_STR(vars->retained_offsets, name, entry);
    if (entry->hh.tbl)
        return entry;
    free(entry);
    return nullptr;
}

int retain_offsets(rpcstack_vars *vars, const char *name, struct sequence_offsets *offsets,
                   rpcstack_var *variable)
{
    variable->levels = 0;
    if (offsets->level_count == 0)
        return 0;
    struct retained_offsets *entry = find_or_add_entry(vars, name);
    if (!entry)
        return fail_out_of_memory();
    sequence_offsets_clear(&entry->offsets);
    entry->offsets = *offsets;
    *offsets = (struct sequence_offsets){};
    for (size_t level = 0; level < entry->offsets.level_count; level++) {
        variable->offsets[level] = entry->offsets.levels[level].items;
        variable->offset_counts[level] = entry->offsets.levels[level].count;
    }
    variable->levels = (int)entry->offsets.level_count;
    return 0;
}

void free_retained_offsets(rpcstack_vars *vars)
{
    struct retained_offsets *entry = vars->retained_offsets, *next;
    HASH_CLEAR(hh, vars->retained_offsets);
    for (; entry; entry = next) {
        next = entry->hh.next;
        sequence_offsets_clear(&entry->offsets);
        free(entry);
    }
}
