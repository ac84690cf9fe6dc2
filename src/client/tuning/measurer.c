/* Owns a farm and its current batch, and turns the driver's state into events. */
#include "client/tuning/measurer.h"

#include "base/error.h"
#include "client/tuning/driver.h"
#include "os/thread.h"

struct measurer {
    struct farm farm;
    struct driver driver;
    int wakeup_fd;
    atomic_bool is_interrupted;
    bool is_device_reported, is_sharing_reported;
};

struct measurer *rpcstack_measurer_create(const struct measurer_options *options)
{
    if (strlen(options->tracker_host) >= HOST_MAX)
        return fail_null("the tracker's host name is over the limit of %d bytes", HOST_MAX - 1);
    struct measurer *measurer = calloc(1, sizeof *measurer);
    if (!measurer)
        return fail_null("out of memory");
    struct farm *farm = &measurer->farm;
    farm->options = *options;
    farm->options.tracker_host = strdup(options->tracker_host);
    farm->options.tracker_key = strdup(options->tracker_key);
    farm->service_count = -1;
    measurer->wakeup_fd = wakeup_fd_open();
    if (farm->options.tracker_host && farm->options.tracker_key && measurer->wakeup_fd >= 0)
        return measurer;
    set_error("cannot create a measurer: %m");
    rpcstack_measurer_destroy(measurer);
    return nullptr;
}

void rpcstack_measurer_destroy(struct measurer *measurer)
{
    close_fd(&measurer->wakeup_fd);
    free((char *)measurer->farm.options.tracker_host);
    free((char *)measurer->farm.options.tracker_key);
    free(measurer->farm.devices);
    free(measurer);
}

int rpcstack_measurer_begin_batch(struct measurer *measurer, const struct batch_request *request)
{
    if (driver_open(&measurer->driver, &measurer->farm, request) == 0)
        return 0;
    driver_close(&measurer->driver);
    return -1;
}

static bool take_device_event(struct measurer *measurer)
{
    bool has_device = measurer->farm.device_count > 0,
         is_sharing = measurer->farm.shares_processors;
    bool is_new =
        has_device != measurer->is_device_reported || is_sharing != measurer->is_sharing_reported;
    measurer->is_device_reported = has_device;
    measurer->is_sharing_reported = is_sharing;
    return is_new;
}

enum measurer_event rpcstack_measurer_run(struct measurer *measurer)
{
    struct driver *driver = &measurer->driver;
    for (;; driver_step(driver, measurer->wakeup_fd)) {
        if (atomic_exchange(&measurer->is_interrupted, false))
            return MEASURER_INTERRUPTED;
        if (take_device_event(measurer))
            return MEASURER_DEVICE_FOUND;
        if (buffer_size(&driver->warnings) > 0) {
            set_error("%s", buffer_data(&driver->warnings));
            buffer_consume(&driver->warnings, strlen(buffer_data(&driver->warnings)) + 1);
            return MEASURER_WARNING;
        }
        if (driver->state == DRIVER_FINISHED)
            return MEASURER_FINISHED;
        if (driver->state == DRIVER_FAILED || driver->state == DRIVER_UNSUPPORTED) {
            set_error("%s", driver->error_message);
            return driver->state == DRIVER_FAILED ? MEASURER_FAILED : MEASURER_UNSUPPORTED_SERVER;
        }
    }
}

double rpcstack_measurer_get_seconds(const struct measurer *measurer, int index)
{
    return scheduler_get_seconds(measurer->driver.scheduler, index);
}

const char *rpcstack_measurer_get_error(const struct measurer *measurer, int index)
{
    return scheduler_get_error(measurer->driver.scheduler, index);
}

const char *rpcstack_measurer_get_query_result(const struct measurer *measurer)
{
    return measurer->driver.query_result;
}

void rpcstack_measurer_end_batch(struct measurer *measurer)
{
    driver_close(&measurer->driver);
}

bool rpcstack_measurer_shares_processors(const struct measurer *measurer)
{
    return measurer->farm.shares_processors;
}

void rpcstack_measurer_interrupt(struct measurer *measurer)
{
    measurer->is_interrupted = true;
    wakeup_fd_signal(measurer->wakeup_fd);
}

void rpcstack_measurer_add_waiters(struct measurer *measurer, int change)
{
    measurer->farm.waiter_count += change;
    wakeup_fd_signal(measurer->wakeup_fd);
}
