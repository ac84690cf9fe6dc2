/* Doubles its first argument into its second, with the fault that a test has patched in. */
#include "../../fixtures/kernels/abi.h"

#include <dlpack/dlpack.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static volatile const struct {
    char marker[8], name[24];
} fault = {"@FAULT@"};

static bool has_fault(const char *name)
{
    return strcmp((const char *)fault.name, name) == 0;
}

static int raise_error(const char *message)
{
    TVMFFIErrorSetRaisedFromCStr("ValueError", message);
    return -1;
}

__attribute__((constructor)) static void crash_while_loading()
{
    if (has_fault("constructor crash"))
        abort();
}

static void *spin_forever(void *)
{
    for (volatile bool is_running = true; is_running;)
        continue;
    return nullptr;
}

static void leave_resources()
{
    pthread_create(&(pthread_t){}, nullptr, spin_forever, nullptr);
    setenv("DAMAGED", "", true);
    dprintf(open("leftover", O_WRONLY | O_CREAT, 0600), "data");
    if (fork() == 0 && setsid() > 0)
        for (;;)
            pause();
}

static int count_page_faults()
{
    static long call_count, previous_fault_count;
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    /* The first call warms up, and its output is compared before the second. */
    if (++call_count > 2 && usage.ru_minflt - previous_fault_count > 16)
        return raise_error("page faults in a timed call");
    previous_fault_count = usage.ru_minflt;
    return 0;
}

static int run_parallel_task(int, struct group *, void *)
{
    return 0;
}

KERNEL(main)
{
    static int call_count;
    const DLTensor *input = args[0].pointer, *output = args[1].pointer;
    float *source = input->data, *target = output->data;
    int64_t count = input->shape[0];
    if (getenv("DAMAGED") || access("leftover", F_OK) == 0)
        return call_count > 0 ? 0 : raise_error("an earlier candidate damaged this process");
    if (input->device.device_type == kDLCPU && ((uintptr_t)source | (uintptr_t)target) % 128 != 0)
        return raise_error("an argument is misaligned");
    if (has_fault("page faults") && count_page_faults() < 0)
        return -1;
    for (int64_t i = 0; i < count - has_fault("last element"); i++)
        target[i] = 2 * source[i];
    if (has_fault("leftovers") && call_count == 0)
        leave_resources();
    struct stat directory;
    if (call_count == 0 && (stat(getenv("TMPDIR"), &directory) < 0 || directory.st_mode & S_IRWXO))
        return raise_error("an earlier candidate changed this directory");
    if (has_fault("directory mode"))
        chmod(".", 0777);
    if (has_fault("directory rename"))
        rename(getenv("TMPDIR"), "../renamed");
    if (has_fault("damage"))
        setenv("DAMAGED", "", true);
    if (has_fault("far overrun"))
        memset(target + count, 1, 8192);
    if (has_fault("near overrun"))
        target[count] = 1;
    if (has_fault("underrun"))
        target[-1] = 1;
    if (has_fault("input write"))
        source[3] = 0;
    if (has_fault("second call") && call_count > 0)
        target[5] = 7;
    if (has_fault("abort"))
        abort();
    if (has_fault("exit"))
        exit(0);
    for (int fd = 3; fd < 64 && (has_fault("close") || has_fault("hang")); fd++)
        close(fd);
    if (has_fault("hang") && signal(SIGALRM, SIG_IGN) != SIG_ERR)
        for (;;)
            pause();
    call_count++;
    return has_fault("error")      ? raise_error("planted error")
           : has_fault("parallel") ? TVMBackendParallelLaunch(run_parallel_task, nullptr, 0)
                                   : 0;
}
