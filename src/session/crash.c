/*
 * The fatal signal handler. The process may be corrupt, so it writes the most reliable data first.
 * If the handler faults or hangs, the process still terminates with the first signal.
 */
#include "session/crash.h"

#include "os/fault.h"
#include "session/backtrace.h"

#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

static struct shared_state *shared_state; /* a signal handler has no context argument */
static atomic_int first_signal;

int find_labeled_function(struct module *module, const char *name, bool in_imports,
                          struct value *result)
{
    if (module->find(module, name, in_imports, result) < 0)
        return -1;
    const char *module_label = module->object.label;
    if (result->type != TYPE_FUNCTION)
        return 0;
    result->object->label =
        module_label ? format_string("%s of %s", name, module_label) : copy_string(name);
    result->function->is_from_module = true;
    return 0;
}

void record_running_function(struct shared_state *shared, const struct function *function)
{
    char *running = shared->running;
    const char *label = function && function->object.label ? function->object.label : "";
    size_t length = strnlen(label, sizeof shared->running - 1);
    memcpy(running, label, length);
    running[length] = '\0';
}

static void reraise_first_signal()
{
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, first_signal);
    sigprocmask(SIG_BLOCK, &blocked,
                nullptr); /* delivered after the handler returns, with the crash's registers */
    signal(first_signal, SIG_DFL);
    raise(first_signal);
}

static void handle_nested_fault(int)
{
    sigset_t no_signals;
    sigemptyset(&no_signals);
    reraise_first_signal();
    sigprocmask(SIG_SETMASK, &no_signals, nullptr);
}

static void handle_fatal_signal(int signal_number, siginfo_t *cause, void *context)
{
    static thread_local bool is_reporting;
    if (is_reporting)
        handle_nested_fault(signal_number);
    if (!atomic_compare_exchange_strong(&first_signal, &(int){0}, signal_number))
        for (;;) /* the threads of a parallel kernel tend to crash together */
            pause();
    is_reporting = true;
    signal(SIGALRM, handle_nested_fault);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 400000}}, nullptr);

    char *report = shared_state->crash;
    size_t capacity = sizeof shared_state->crash;
    if (cause->si_code > 0 && cause->si_code != SI_KERNEL) {
        shared_state->fault_address = (uintptr_t)cause->si_addr;
        snprintf(report, capacity, "fault address 0x%jx\n", (uintmax_t)(uintptr_t)cause->si_addr);
    }
    write_backtrace(get_fault_registers(context), report, capacity);
    fflush(stdout); /* the kernel's last output may be an incomplete line */
    reraise_first_signal();
}

void redirect_crash_report(struct shared_state *shared)
{
    shared_state = shared;
}

void install_crash_handler(struct shared_state *shared)
{
    static const int fatal_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS};
    static char stack[KIB(128)]; /* in case a kernel overflows the main stack */
    shared_state = shared;
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, nullptr);
    mark_backtrace_base();
    struct sigaction action = {.sa_sigaction = handle_fatal_signal,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    for (size_t i = 0; i < COUNT(fatal_signals); i++)
        sigaction(fatal_signals[i], &action, nullptr);
}
