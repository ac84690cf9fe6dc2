/* The tables of protocol versions and of device attributes. */
#include "protocol/tvm/version.h"

#include "base/error.h"

/*
 * 0.9.0 also drops AllocData, and lets a copy's byte_offset exceed the size of its view. Neither
 * needs a column: a server checks every offset against the allocation, in any version.
 */
static const struct protocol_version versions[] = {
    {"0.8.0"}, /* TVM 0.8 to 0.27 */
    {"0.9.0", .names_attributes = true, .always_packs = true},
};

static const char *const attribute_names[] = {
    "exist",
    "max_threads_per_block",
    "warp_size",
    "max_shared_memory_per_block",
    "compute_version",
    "device_name",
    "max_clock_rate",
    "multi_processor_count",
    "max_thread_dimensions",
    "max_registers_per_block",
    "gcn_arch",
    "api_version",
    "driver_version",
    "l2_cache_size_bytes",
    "total_global_memory",
    "available_global_memory",
    "image_pitch_alignment",
};

const struct protocol_version *get_protocol_version(size_t index)
{
    return index < COUNT(versions) ? &versions[index] : nullptr;
}

const struct protocol_version *find_protocol_version(struct span name)
{
    for (size_t i = 0; i < COUNT(versions); i++)
        if (name.size == strlen(versions[i].name) &&
            memcmp(name.data, versions[i].name, name.size) == 0)
            return &versions[i];
    return nullptr;
}

const struct protocol_version *parse_protocol_version(struct span body, size_t *size)
{
    uint64_t length;
    if (body.size < sizeof length)
        return nullptr;
    memcpy(&length, body.data, sizeof length);
    if (length > body.size - sizeof length)
        return nullptr;
    *size = sizeof length + (size_t)length;
    return find_protocol_version((struct span){body.data + sizeof length, (size_t)length});
}

int reject_protocol_version(const char *name)
{
    return fail("the client speaks protocol %.16s, but rpcstack speaks %s to %s; use TVM 0.8 or "
                "later, or upgrade rpcstack",
                name, versions[0].name, versions[COUNT(versions) - 1].name);
}

const char *get_attribute_name(int64_t number)
{
    return (uint64_t)number < COUNT(attribute_names) ? attribute_names[number] : nullptr;
}

int get_attribute_number(const char *name)
{
    for (int number = 0; number < (int)COUNT(attribute_names); number++)
        if (string_equal(attribute_names[number], name))
            return number;
    return -1;
}
