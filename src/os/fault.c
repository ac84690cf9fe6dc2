/* Each processor's registers, as Linux saves them. */
#include "os/fault.h"

#include <sys/resource.h>
#include <ucontext.h>

struct fault get_fault_registers(const void *context)
{
    [[maybe_unused]] const mcontext_t *saved = &((const ucontext_t *)context)->uc_mcontext;
#if defined(__x86_64__)
    return (struct fault){(uintptr_t)saved->gregs[REG_RIP]};
#elif defined(__aarch64__)
    return (struct fault){saved->pc, saved->regs[30]};
#elif defined(__arm__)
    return (struct fault){saved->arm_pc, saved->arm_lr};
#elif defined(__riscv)
    return (struct fault){saved->__gregs[0], saved->__gregs[1]};
#else
    return (struct fault){};
#endif
}

void set_core_size_limit(uint64_t size)
{
    struct rlimit limit;
    getrlimit(RLIMIT_CORE, &limit);
    limit.rlim_cur = MIN((rlim_t)size, limit.rlim_max);
    setrlimit(RLIMIT_CORE, &limit);
}
