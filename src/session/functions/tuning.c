/* The functions that prepare a kernel's arguments for timing: random fill and cache flush. */
#include "base/error.h"
#include "os/cpu_cache.h"
#include "session/functions/functions.h"
#include "session/hash.h"
#include "session/transfer.h"

/* In [1, 10), even after rounding. */
static inline float generate_random_float(uint32_t counter)
{
    return 1 + (float)(int32_t)(hash_u32(counter) >> 12) * (9 * 0x1p-20F);
}

/* Truncates the fraction. Valid only for a positive number in the normal range. */
static inline uint16_t truncate_to_half(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits >> 13) - ((127 - 15) << 10));
}

#define FILL(type, convert)                                                                        \
    for (uint32_t i = 0; i < count; i++) {                                                         \
        type element = convert(generate_random_float(first + i));                                  \
        memcpy((char *)chunk + (size_t)i * sizeof element, &element, sizeof element);              \
    }

/* As in TVM, only the width selects the values: a 32-bit integer tensor is filled with floats. */
static int fill_chunk(void *chunk, size_t size, void *type)
{
    static uint32_t counter;
    unsigned bits = ((DLDataType *)type)->bits;
    uint32_t first = counter, count = (uint32_t)(size / howmany(bits, 8));
    counter += count;
    if (bits == 1)
        memset(chunk, true, size);
    else if (bits == 4)
        FILL(uint8_t, 16 + (uint8_t)) /* neither half of the byte is zero */
    else if (bits == 8)
        FILL(uint8_t, (uint8_t))
    else if (bits == 16)
        FILL(uint16_t, truncate_to_half)
    else if (bits == 32)
        FILL(float, (float))
    else
        FILL(double, (double))
    return 0;
}

static int fill_with_random(const struct invocation *call)
{
    const struct session *session = call->context;
    DLTensor *tensor = call->args[0].descriptor;
    unsigned bits = tensor->dtype.bits;
    if (bits == 0 || bits == 2 || bits > 64 || !powerof2(bits))
        return fail("cannot fill a tensor whose elements have %u bits", bits);
    if (check_packing_known(session, tensor) < 0)
        return -1;
    /* Any OpenCL tensor may be a texture, which does not support partial copies. */
    bool is_one_chunk = tensor->device.device_type == kDLOpenCL && bits >= 8;
    return transfer_fill(session->runtime, tensor, get_tensor_extent(call->context, tensor),
                         is_one_chunk, fill_chunk, &tensor->dtype);
}

static int flush_cache(const struct invocation *call)
{
    struct iovec ranges[call->count + 1], first = {};
    size_t range_count = 0;
    for (int i = 0; i < call->count; i++) {
        const DLTensor *tensor = call->args[i].descriptor;
        if (call->args[i].type != TYPE_DESCRIPTOR || !is_cpu(tensor->device) || !tensor->data)
            continue;
        *(i == 0 ? &first : &ranges[range_count++]) =
            (struct iovec){get_tensor_data(tensor), get_tensor_extent(call->context, tensor)};
    }
    return flush_cpu_cache(ranges, range_count, first);
}

const struct native tuning_functions[] = {
    {"tvm.contrib.random.random_fill", "t", fill_with_random},
    {"tvm.contrib.random.random_fill_for_measure", "t", fill_with_random},
    {"cache_flush_cpu_non_first_arg", "|.t*", flush_cache},
    {"runtime.CacheFlushCPUArguments", "|.t*", flush_cache}, /* its name after TVM 0.27 */
    {},
};
