/* Futexes, event descriptors and a thread's own resource usage. */
#include "os/thread.h"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void futex_wait(atomic_int *word, int value)
{
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, nullptr);
}

void futex_wake(atomic_int *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1);
}

int wakeup_fd_open()
{
    return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

void wakeup_fd_signal(int wakeup_fd)
{
    eventfd_write(wakeup_fd, 1);
}

void wakeup_fd_clear(int wakeup_fd)
{
    eventfd_read(wakeup_fd, &(eventfd_t){});
}

struct resource_usage get_resource_usage()
{
    struct rusage process, thread;
    struct timespec cpu_time;
    getrusage(RUSAGE_SELF, &process);
    getrusage(RUSAGE_THREAD, &thread);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu_time);
    return (struct resource_usage){(double)cpu_time.tv_sec + (double)cpu_time.tv_nsec / 1e9,
                                   process.ru_nivcsw, thread.ru_nivcsw, process.ru_minflt};
}
