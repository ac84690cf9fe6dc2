/* Reads features from CPUID or the auxiliary vector, and cache sizes from sysfs. */
#include "os/processor_info.h"

#include "os/cpus.h"

#include <sys/auxv.h>

/* It is present if `word` has all bits of `mask`. */
struct feature {
    const char *name;
    unsigned long word, mask;
};

[[maybe_unused]] static void add_features(struct processor_info *info,
                                          const struct feature *features, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if ((features[i].word & features[i].mask) == features[i].mask)
            strings_add(&info->features, features[i].name);
}

#ifdef __x86_64__
#include <cpuid.h>

enum { XSTATE_AVX = 0x6, XSTATE_AVX512 = 0xe6 };

struct cpuid {
    unsigned eax, ebx, ecx, edx;
};

static struct cpuid read_cpuid(unsigned leaf, unsigned subleaf)
{
    struct cpuid result = {};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

static void describe_architecture(struct processor_info *info)
{
    struct cpuid basic = read_cpuid(1, 0), extended = read_cpuid(7, 0);
    unsigned saved_state = 0; /* a vector unit is usable only if the kernel saves its registers */
    if (basic.ecx & bit_OSXSAVE)
        __asm__("xgetbv" : "=a"(saved_state) : "c"(0) : "edx");
    unsigned long avx = (saved_state & XSTATE_AVX) == XSTATE_AVX ? ~0UL : 0;
    unsigned long avx512 = (saved_state & XSTATE_AVX512) == XSTATE_AVX512 ? ~0UL : 0;
    const struct feature features[] = {
        {"ssse3", basic.ecx, bit_SSSE3},
        {"sse4.1", basic.ecx, bit_SSE4_1},
        {"sse4.2", basic.ecx, bit_SSE4_2},
        {"popcnt", basic.ecx, bit_POPCNT},
        {"avx", basic.ecx & avx, bit_AVX},
        {"fma", basic.ecx & avx, bit_FMA},
        {"f16c", basic.ecx & avx, bit_F16C},
        {"avx2", extended.ebx & avx, bit_AVX2},
        {"bmi", extended.ebx, bit_BMI},
        {"bmi2", extended.ebx, bit_BMI2},
        {"avxvnni", (extended.eax > 0 ? read_cpuid(7, 1).eax : 0) & avx, bit_AVXVNNI},
        {"avx512f", extended.ebx & avx512, bit_AVX512F},
        {"avx512bw", extended.ebx & avx512, bit_AVX512BW},
        {"avx512cd", extended.ebx & avx512, bit_AVX512CD},
        {"avx512dq", extended.ebx & avx512, bit_AVX512DQ},
        {"avx512vl", extended.ebx & avx512, bit_AVX512VL},
        {"avx512vnni", extended.ecx & avx512, bit_AVX512VNNI},
    };
    info->triple = "x86_64-linux-gnu";
    info->cpu = "x86-64";
    add_features(info, features, COUNT(features));
}
#elif defined(__aarch64__)
static void describe_architecture(struct processor_info *info)
{
    unsigned long hwcap = getauxval(AT_HWCAP);
    const struct feature features[] = {
        {"neon", hwcap, 1UL << 1},
        {"fullfp16", hwcap, 3UL << 9},
        {"dotprod", hwcap, 1UL << 20},
        {"i8mm", getauxval(AT_HWCAP2), 1UL << 13},
    };
    info->triple = "aarch64-linux-gnu";
    info->cpu = "generic";
    add_features(info, features, COUNT(features));
}
#elif defined(__arm__)
static void describe_architecture(struct processor_info *info)
{
    unsigned long hwcap = getauxval(AT_HWCAP);
    /* LLVM's armv7a has NEON unless it is removed, so the triple for a board without is armv6. */
    bool has_neon = hwcap & 1UL << 12;
    const struct feature features[] = {
        {"neon", hwcap, 1UL << 12},
        {"vfp4", hwcap, 1UL << 12 | 1UL << 16},
        {"vfp3d16", hwcap, 1UL << 13},
    };
    info->triple = has_neon ? "armv7a-linux-gnueabihf" : "armv6-linux-gnueabihf";
    info->cpu = "generic";
    add_features(info, features, COUNT(features));
}
#elif defined(__riscv) && defined(__LP64__)
static void describe_architecture(struct processor_info *info)
{
    static const char *const extensions[] = {"m", "a", "f", "d", "c", "v"};
    info->triple = "riscv64-linux-gnu";
    info->cpu = "generic-rv64";
    for (size_t i = 0; i < COUNT(extensions); i++) {
        struct feature feature = {extensions[i], getauxval(AT_HWCAP),
                                  1UL << (*extensions[i] - 'a')};
        add_features(info, &feature, 1);
    }
}
#else
static void describe_architecture(struct processor_info *)
{
}
#endif

static char *read_cache_attribute(int cpu, int index, const char *name)
{
    AUTO_FREE char *path =
        format_string("/sys/devices/system/cpu/cpu%d/cache/index%d/%s", cpu, index, name);
    return read_file(path, &(size_t){0});
}

static size_t read_data_cache_bytes(int cpu, long level)
{
    for (int index = 0;; index++) {
        AUTO_FREE char *level_text = read_cache_attribute(cpu, index, "level");
        AUTO_FREE char *type = read_cache_attribute(cpu, index, "type");
        AUTO_FREE char *kibibytes = read_cache_attribute(cpu, index, "size");
        if (!level_text || !type || !kibibytes)
            return 0;
        if (strtol(level_text, nullptr, 10) == level && !skip_prefix(type, "Instruction"))
            return KIB(strtoul(kibibytes, nullptr, 10));
    }
}

struct processor_info get_processor_info()
{
    AUTO_FREE struct cpu_order *order = cpus_read_order();
    int cpu = order->items[0].id;
    struct processor_info info = {"", "", .l1d_bytes = read_data_cache_bytes(cpu, 1),
                                  .l2_bytes = read_data_cache_bytes(cpu, 2)};
    describe_architecture(&info);
    return info;
}
