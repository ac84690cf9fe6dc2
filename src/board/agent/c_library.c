/* Only functions that glibc, musl and Android's C library all call in the same way are here. */
#include "board/agent/c_library.h"

#include <stddef.h>

#ifndef RPCSTACK_STATIC
const struct named_address *c_library_get_functions()
{
    return nullptr;
}
#else
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

// clang-format off
#define MATH_FUNCTIONS(X) \
    X(acos) X(acosh) X(asin) X(asinh) X(atan) X(atan2) X(atanh) X(cbrt) X(ceil) X(copysign) \
    X(cos) X(cosh) X(erf) X(erfc) X(exp) X(exp10) X(exp2) X(expm1) X(fabs) X(fdim) X(floor) \
    X(fma) X(fmax) X(fmin) X(fmod) X(frexp) X(hypot) X(ilogb) X(ldexp) X(lgamma) X(llrint) \
    X(llround) X(log) X(log10) X(log1p) X(log2) X(logb) X(lrint) X(lround) X(modf) X(nearbyint) \
    X(nextafter) X(pow) X(remainder) X(remquo) X(rint) X(round) X(scalbn) X(sin) X(sincos) \
    X(sinh) X(sqrt) X(tan) X(tanh) X(tgamma) X(trunc)
#define LIBC_SYMBOLS(X) \
    X(memchr) X(memcmp) X(memcpy) X(memmove) X(memset) X(bcmp) X(bzero) X(strcat) X(strchr) \
    X(strcmp) X(strcpy) X(strdup) X(strerror) X(strlen) X(strncmp) X(strncpy) X(strnlen) \
    X(strrchr) X(strstr) X(abs) X(labs) X(atoi) X(atol) X(strtod) X(strtof) X(strtol) X(strtoll) \
    X(strtoul) X(strtoull) X(qsort) X(bsearch) X(rand) X(srand) X(getenv) X(malloc) X(calloc) \
    X(realloc) X(free) X(posix_memalign) X(aligned_alloc) X(memalign) X(munmap) X(mprotect) \
    X(printf) X(fprintf) X(dprintf) X(sprintf) X(snprintf) X(vprintf) X(vfprintf) X(vsnprintf) \
    X(puts) X(putchar) X(fputs) X(fputc) X(putc) X(perror) X(fflush) X(fopen) X(fclose) X(fread) \
    X(fwrite) X(fgets) X(stdin) X(stdout) X(stderr) X(open) X(close) X(read) X(write) X(unlink) \
    X(mkdir) X(getcwd) X(chdir) X(system) X(fork) X(setsid) X(waitpid) X(getpid) X(getppid) \
    X(getuid) X(kill) X(raise) X(signal) X(alarm) X(pause) X(abort) X(exit) X(_exit) X(sleep) \
    X(usleep) X(nanosleep) X(clock) X(clock_gettime) X(gettimeofday) X(time) X(sched_yield) \
    X(sched_getaffinity) X(sched_getcpu) X(syscall) X(getauxval) X(__assert_fail) \
    X(__errno_location) X(__stack_chk_fail) X(__stack_chk_guard)
#define COMPILER_HELPERS(X) \
    X(__powisf2) X(__powidf2) X(__mulsc3) X(__muldc3) X(__divsc3) X(__divdc3) X(__popcountdi2)
#if defined(__LP64__)
#define WORD_SIZE_HELPERS(X) \
    X(__multi3) X(__divti3) X(__modti3) X(__udivti3) X(__umodti3) X(__ashlti3) X(__ashrti3) \
    X(__lshrti3) X(__fixsfti) X(__fixdfti) X(__fixunssfti) X(__fixunsdfti) X(__floattisf) \
    X(__floattidf) X(__floatuntisf) X(__floatuntidf) X(__clzdi2) X(__ctzdi2)
#elif defined(__arm__)
#define WORD_SIZE_HELPERS(X) \
    X(__modsi3) X(__umodsi3) X(__divdi3) X(__moddi3) X(__udivdi3) X(__umoddi3) X(__popcountsi2) \
    X(__aeabi_idiv) X(__aeabi_idivmod) X(__aeabi_uidiv) X(__aeabi_uidivmod) X(__aeabi_ldivmod) \
    X(__aeabi_uldivmod) X(__aeabi_lmul) X(__aeabi_llsl) X(__aeabi_llsr) X(__aeabi_lasr) \
    X(__aeabi_f2lz) X(__aeabi_f2ulz) X(__aeabi_d2lz) X(__aeabi_d2ulz) X(__aeabi_l2f) \
    X(__aeabi_ul2f) X(__aeabi_l2d) X(__aeabi_ul2d)
#else
#define WORD_SIZE_HELPERS(X)
#endif
// clang-format on

/* Declaring the symbols as arrays gives their addresses without their prototypes. */
#define DECLARE_LINKED(name) extern const char linked_##name[] __asm__(#name);
#define LIST_LINKED(name) {#name, linked_##name},

#define DECLARE_DOUBLE_AND_FLOAT(name) DECLARE_LINKED(name) DECLARE_LINKED(name##f)
#define LIST_DOUBLE_AND_FLOAT(name) LIST_LINKED(name) LIST_LINKED(name##f)
MATH_FUNCTIONS(DECLARE_DOUBLE_AND_FLOAT)
LIBC_SYMBOLS(DECLARE_LINKED)
COMPILER_HELPERS(DECLARE_LINKED)
WORD_SIZE_HELPERS(DECLARE_LINKED)

/* Workers run no destructors, and no Android system property is set. */
static int return_zero()
{
    return 0;
}

static void fail_assertion(const char *file, int line, const char *function, const char *condition)
{
    fprintf(stderr, "%s:%d: %s: assertion \"%s\" failed\n", file, line, function, condition);
    abort();
}

/* glibc's fortified functions have an additional flag argument. */
static int fprintf_unchecked(FILE *file, int, const char *pattern, ...)
{
    va_list args;
    va_start(args, pattern);
    int printed = vfprintf(file, pattern, args);
    va_end(args);
    return printed;
}

static int printf_unchecked(int, const char *pattern, ...)
{
    va_list args;
    va_start(args, pattern);
    int printed = vprintf(pattern, args);
    va_end(args);
    return printed;
}

#ifdef __arm__
/* The ARM EABI's variants take the size before the value. */
static void set_memory(void *start, size_t size, int byte)
{
    memset(start, byte, size);
}

static void clear_memory(void *start, size_t size)
{
    memset(start, 0, size);
}

#define ALIGNED_VARIANTS(name, function)                                                           \
    {name, function}, {name "4", function}, {name "8", function},
#define ARCHITECTURE_SYMBOLS                                                                       \
    ALIGNED_VARIANTS("__aeabi_memcpy", memcpy)                                                     \
    ALIGNED_VARIANTS("__aeabi_memmove", memmove)                                                   \
    ALIGNED_VARIANTS("__aeabi_memset", set_memory)                                                 \
    ALIGNED_VARIANTS("__aeabi_memclr", clear_memory){"__aeabi_unwind_cpp_pr0", abort},             \
        {"__aeabi_unwind_cpp_pr1", abort}, {"__aeabi_atexit", return_zero},
#else
#define ARCHITECTURE_SYMBOLS
#endif

const struct named_address *c_library_get_functions()
{
    /* Android's code keeps its stack guard in the 64 bytes that such an alignment leaves free. */
    static thread_local alignas(64) volatile char android_tls_padding;
    (void)android_tls_padding;
    // clang-format off
    static const struct named_address table[] = {
        MATH_FUNCTIONS(LIST_DOUBLE_AND_FLOAT) LIBC_SYMBOLS(LIST_LINKED) ARCHITECTURE_SYMBOLS
        COMPILER_HELPERS(LIST_LINKED) WORD_SIZE_HELPERS(LIST_LINKED)
        {"__cxa_atexit", return_zero}, {"__cxa_finalize", return_zero},
        {"__register_atfork", return_zero}, {"__system_property_get", return_zero},
        {"__errno", __errno_location}, {"__getauxval", getauxval}, {"__assert2", fail_assertion},
        {"__printf_chk", printf_unchecked}, {"__fprintf_chk", fprintf_unchecked},
        {"__memcpy_chk", memcpy}, {"__memmove_chk", memmove}, {"__memset_chk", memset},
        {},
    };
    // clang-format on
    return table;
}
#endif
