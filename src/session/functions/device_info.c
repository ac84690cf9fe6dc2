/* Describes this device as a TVM target, in JSON. */
#include "base/error.h"
#include "base/text.h"
#include "os/processor_info.h"
#include "runtime/registry.h"
#include "session/functions/functions.h"

/* A target has no attribute for cache sizes, so they are written into "model". */
static void add_cache_sizes(json_t *target, const struct processor_info *info)
{
    AUTO_STRINGS sizes = {};
    if (info->l1d_bytes)
        strings_set_variable(&sizes, "l1d=%zu", info->l1d_bytes);
    if (info->l2_bytes)
        strings_set_variable(&sizes, "l2=%zu", info->l2_bytes);
    AUTO_FREE char *model = join_strings(&sizes, " ");
    if (*model)
        json_object_set_new(target, "model", json_string(model));
}

static int describe_device(const struct invocation *call)
{
    AUTO_VALUE thread_count = {};
    if (call_global_function("runtime.NumThreads", nullptr, 0, &thread_count) < 0)
        return -1;
    struct processor_info info = get_processor_info();
    AUTO_STRINGS features = info.features;
    if (!*info.triple)
        return fail("rpcstack knows no TVM target for the architecture of this device");
    json_t *attributes = json_array();
    for (size_t i = 0; i < features.count; i++)
        json_array_append_new(attributes, json_sprintf("+%s", features.items[i]));
    json_auto_t *target = json_pack(
        "{ss ss ss so ss* ss* si}", "kind", "llvm", "mtriple", info.triple, "mcpu", info.cpu,
        "mattr", attributes, "mfloat-abi", skip_prefix(info.triple, "arm") ? "hard" : nullptr,
        "mabi", skip_prefix(info.triple, "riscv") ? "lp64d" : nullptr, "num-cores",
        (int)thread_count.integer);
    if (features.count == 0)
        json_object_del(target, "mattr");
    add_cache_sizes(target, &info);
    AUTO_FREE char *text = check_allocation(json_dumps(target, JSON_COMPACT));
    return return_text(call->result, text);
}

const struct native device_info_functions[] = {
    {"rpcstack.device_info", "", describe_device},
    {},
};
