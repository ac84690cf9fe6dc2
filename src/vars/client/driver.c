/* Polls the shards' sockets, in a waiting caller or in a background thread. */
#include "vars/client/driver.h"

#include "base/error.h"
#include "os/socket.h"
#include "os/thread.h"
#include "vars/client/transport.h"

#include <errno.h>
#include <math.h>
#include <signal.h>

/* The resolution of timeouts, and the longest that a small call's reply stays unread. */
constexpr double TICK_SECONDS = 0.1;
/* How long a caller waits for a small call's prerequisite. A handoff costs about as much. */
constexpr double PREREQUISITE_WAIT_SECONDS = 200e-6;
/* A shard that falls this far behind that rate is waiting for a step, or is busy. */
constexpr double STALL_SECONDS = 10e-3;
constexpr double STALL_BYTES_PER_SECOND = 250e6;
enum { UNREAD_REPLY_COUNT_MAX = 64 }; /* too few to fill a socket buffer and block the shard */

static struct timespec convert_to_timespec(double seconds)
{
    return (struct timespec){(time_t)seconds, (long)((seconds - floor(seconds)) * 1e9)};
}

static void wait_for_condition(pthread_cond_t *condition, rpcstack_vars *vars, double deadline)
{
    struct timespec limit =
        convert_to_timespec(MIN(deadline, get_monotonic_seconds() + TICK_SECONDS));
    pthread_cond_timedwait(condition, &vars->lock, &limit);
}

static void poll_sockets(rpcstack_vars *vars, double deadline, struct spin *spin)
{
    struct pollfd *poll_fds = vars->driver.poll_fds, *wakeup = &poll_fds[vars->shard_count];
    for (size_t i = 0; i < vars->shard_count; i++) {
        const struct shard_link *shard = &vars->shards[i];
        poll_fds[i] = (struct pollfd){shard->oldest_call ? shard->reader.fd : -1,
                                      transport_has_output(shard) ? POLLIN | POLLOUT : POLLIN, 0};
    }
    pthread_mutex_unlock(&vars->lock);
    int ready_count = 0;
    for (spin_begin(spin); ready_count == 0 && spin_should_continue(spin);)
        ready_count = poll(poll_fds, vars->shard_count + 1, 0);
    struct timespec timeout =
        convert_to_timespec(MIN(MAX(deadline - get_monotonic_seconds(), 0), TICK_SECONDS));
    if (ready_count == 0)
        ppoll(poll_fds, vars->shard_count + 1, &timeout, nullptr);
    if (wakeup->revents)
        wakeup_fd_clear(wakeup->fd);
    pthread_mutex_lock(&vars->lock);
}

static void release_driver(struct driver *driver)
{
    driver->is_acquired = false;
    pthread_cond_broadcast(&driver->was_released);
}

static void poll_and_transfer(rpcstack_vars *vars, double deadline, struct spin *spin)
{
    const struct pollfd *poll_fds = vars->driver.poll_fds;
    poll_sockets(vars, deadline, spin);
    for (size_t i = 0; i < vars->shard_count; i++) {
        if (poll_fds[i].revents & POLLOUT)
            transport_write_calls(&vars->shards[i]);
        if (poll_fds[i].revents & ~POLLOUT)
            transport_read_replies(&vars->shards[i]);
        transport_check_deadlines(&vars->shards[i]);
    }
}

static void drive_until_idle(rpcstack_vars *vars, double deadline, bool may_spin)
{
    struct driver *driver = &vars->driver;
    driver->is_acquired = true;
    do
        poll_and_transfer(vars, deadline,
                          may_spin ? &driver->spin : &(struct spin){.waits_to_skip = 1});
    while (vars->outstanding_count > 0 && !driver->is_stopping &&
           get_monotonic_seconds() < deadline);
    release_driver(driver);
}

static bool has_blocked_inline_call(const rpcstack_vars *vars)
{
    for (const struct shard_link *shard = vars->shards; shard < vars->shards + vars->shard_count;
         shard++)
        if (shard->sends_inline && shard->unsent_call && shard->unsent_call->prerequisite_serial)
            return true;
    return false;
}

/* It never spins, which would take a CPU from the caller's computation. */
static void *run_background_thread(void *argument)
{
    rpcstack_vars *vars = argument;
    pthread_mutex_lock(&vars->lock);
    while (!vars->driver.is_stopping)
        if (vars->outstanding_count > 0 && !vars->driver.is_acquired)
            drive_until_idle(vars, INFINITY, false);
        else
            wait_for_condition(&vars->driver.has_work, vars, INFINITY);
    pthread_mutex_unlock(&vars->lock);
    return nullptr;
}

void driver_notify(rpcstack_vars *vars)
{
    struct driver *driver = &vars->driver;
    struct shard_link *end = vars->shards + vars->shard_count;
    if (driver->is_acquired) {
        wakeup_fd_signal(driver->wakeup_fd);
        return;
    }
    driver->is_acquired = true;
    for (struct shard_link *shard = vars->shards; shard < end; shard++)
        if (*shard->fatal_error)
            transport_fail_calls(shard, shard->fatal_error);
        else if (shard->sends_inline)
            transport_write_calls(shard);
    for (double deadline = get_monotonic_seconds() + PREREQUISITE_WAIT_SECONDS;
         has_blocked_inline_call(vars) && get_monotonic_seconds() < deadline;)
        poll_and_transfer(vars, deadline, &driver->spin);
    release_driver(driver);
    bool needs_thread = vars->outstanding_count > UNREAD_REPLY_COUNT_MAX;
    for (struct shard_link *shard = vars->shards; shard < end; shard++) {
        needs_thread |= shard->unsent_call != nullptr;
        shard->sends_inline = false;
    }
    if (needs_thread)
        pthread_cond_signal(&driver->has_work);
}

bool driver_write_until_stalled(struct shard_link *shard)
{
    struct driver *driver = &shard->vars->driver;
    const struct call *call = shard->unsent_call;
    double size = (double)get_parts_size(call->payload, COUNT(call->payload));
    double end_time = get_monotonic_seconds() + STALL_SECONDS + size / STALL_BYTES_PER_SECOND;
    driver->is_acquired = true;
    transport_write_calls(shard);
    while ((call = shard->unsent_call) && call->defers_copy) {
        double unwritten_size = (double)get_parts_size(shard->unwritten, COUNT(shard->unwritten));
        double deadline = end_time - unwritten_size / STALL_BYTES_PER_SECOND;
        if (get_monotonic_seconds() >= deadline)
            break;
        poll_and_transfer(shard->vars, deadline, &driver->spin);
    }
    release_driver(driver);
    return call && call->defers_copy;
}

void driver_wait(rpcstack_vars *vars, double deadline)
{
    struct driver *driver = &vars->driver;
    while (vars->outstanding_count > 0 && driver->is_acquired && get_monotonic_seconds() < deadline)
        wait_for_condition(&driver->was_released, vars, deadline);
    if (vars->outstanding_count > 0 && !driver->is_acquired)
        drive_until_idle(vars, deadline, true);
    if (vars->outstanding_count > 0)
        pthread_cond_signal(&driver->has_work);
}

int driver_start(rpcstack_vars *vars)
{
    struct driver *driver = &vars->driver;
    AUTO_CLOSE int wakeup_fd = wakeup_fd_open();
    if (wakeup_fd < 0)
        return fail("cannot start the client's thread: %m");
    AUTO_FREE struct pollfd *poll_fds = calloc(vars->shard_count + 1, sizeof *poll_fds);
    if (!poll_fds)
        return fail_out_of_memory();
    *driver = (struct driver){.wakeup_fd = wakeup_fd};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&driver->has_work, &monotonic);
    pthread_cond_init(&driver->was_released, &monotonic);
    pthread_condattr_destroy(&monotonic);

    sigset_t all_signals, previous_mask; /* only the host program's threads may receive signals */
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    int error_number = pthread_create(&driver->thread, nullptr, run_background_thread, vars);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    if (error_number)
        return fail("cannot start the client's thread: out of memory, or at the process limit");
    driver->poll_fds = poll_fds;
    poll_fds = nullptr;
    driver->poll_fds[vars->shard_count] = (struct pollfd){take_fd(&wakeup_fd), POLLIN, 0};
    return 0;
}

void driver_stop(rpcstack_vars *vars)
{
    struct driver *driver = &vars->driver;
    if (!driver->poll_fds)
        return;
    pthread_mutex_lock(&vars->lock);
    driver->is_stopping = true;
    pthread_cond_signal(&driver->has_work);
    pthread_mutex_unlock(&vars->lock);
    wakeup_fd_signal(driver->wakeup_fd);
    pthread_join(driver->thread, nullptr);
    close(driver->wakeup_fd);
    free(driver->poll_fds);
}
