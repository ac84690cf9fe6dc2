/* The event loop between the scheduler, the tracker and the leased devices. */
#include "client/tuning/driver.h"

#include "base/error.h"
#include "client/tuning/device_session.h"
#include "os/thread.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <utlist.h>

enum { TICK_MILLISECONDS = 100, RESENDS_MAX = 2 };
constexpr double DEFAULT_GRACE_PERIOD = 10;
constexpr double OPEN_TIMEOUT = 15;
constexpr double SLOW_OPEN_SECONDS = 1; /* another device is then requested in its place */
constexpr double RELEASE_TIMEOUT = 1;
constexpr double WAIT_WARNING_DELAY = 2;
constexpr double WARNING_INTERVAL = 60;

enum lease_state {
    LEASE_OPENING,
    LEASE_DEFERRED, /* until the tuner leaves the processors that it shares with the device */
    LEASE_QUERYING,
    LEASE_MEASURING,
};

struct lease {
    struct device_session session;
    enum lease_state state;
    int known_index, scheduler_index;
    int resend_count;
    double activity_time, cooldown_end_time;
    struct lease *prev, *next;
};

static struct transport *get_transport(struct lease *lease)
{
    return &lease->session.client.transport;
}

PRINTF(2) static void add_warning(struct driver *driver, const char *pattern, ...)
{
    char text[KIB(3)];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    buffer_try_append(&driver->warnings, text, strlen(text) + 1);
}

static void fail_batch(struct driver *driver, enum driver_state state, const char *message)
{
    driver->state = state;
    snprintf(driver->error_message, sizeof driver->error_message, "%s", message);
}

static double get_grace_period(const struct driver *driver)
{
    double timeout = driver->farm->options.timeout_seconds;
    return timeout > 0 ? timeout : DEFAULT_GRACE_PERIOD;
}

/* `loss_message` is nullptr if this side ends the session. */
static void end_lease(struct driver *driver, struct lease *lease, const char *loss_message)
{
    if (lease->state == LEASE_MEASURING)
        scheduler_disconnect(driver->scheduler, lease->scheduler_index, loss_message,
                             get_monotonic_seconds());
    if (lease->state != LEASE_OPENING)
        driver->farm->devices[lease->known_index].is_connected = false;
    device_session_close(&lease->session);
    DL_DELETE(driver->leases, lease);
    driver->lease_count--;
    free(lease);
}

static void record_open_failure(struct driver *driver, struct lease *lease)
{
    snprintf(driver->open_error, sizeof driver->open_error, "cannot use the device at %s: %s",
             get_transport(lease)->peer.text, get_error_message());
    driver->was_server_unsupported = lease->session.is_unsupported;
    driver->request_time =
        get_monotonic_seconds() + fmin(0.02 * exp2(driver->open_failure_count++), 1);
}

static void fail_lease(struct driver *driver, struct lease *lease)
{
    if (lease->state == LEASE_OPENING || lease->state == LEASE_QUERYING)
        record_open_failure(driver, lease);
    if (lease->state == LEASE_QUERYING)
        fail_batch(driver, DRIVER_FAILED, driver->open_error);
    end_lease(driver, lease, get_error_message());
}

static void on_grant(struct lease_queue *queue, const struct lease_grant *grant)
{
    struct driver *driver = CONTAINER_OF(queue, struct driver, queue);
    struct lease *lease = calloc(1, sizeof *lease);
    if (!lease) {
        fail_batch(driver, DRIVER_FAILED, "out of memory");
        return;
    }
    lease->activity_time = get_monotonic_seconds();
    DL_APPEND(driver->leases, lease);
    driver->lease_count++;
    if (device_session_open(&lease->session, grant, &driver->farm->options, driver->request) < 0)
        fail_lease(driver, lease);
}

int driver_open(struct driver *driver, struct farm *farm, const struct batch_request *request)
{
    const struct measurer_options *options = &farm->options;
    *driver = (struct driver){.farm = farm,
                              .request = request,
                              .queue = {.tracker.port = options->tracker_port,
                                        .key = options->tracker_key,
                                        .priority = options->priority,
                                        .on_grant = on_grant},
                              .progress_time = get_monotonic_seconds()};
    snprintf(driver->queue.tracker.host, HOST_MAX, "%s", options->tracker_host);
    lease_queue_open(&driver->queue);
    for (int i = 0; i < farm->device_count; i++)
        farm->devices[i].scheduler_index = -1;
    driver->scheduler = scheduler_create(&(struct scheduler_options){
        request->candidate_count, request->baseline_seconds, options->lease_limit,
        get_grace_period(driver), options->min_sample_seconds * options->min_sample_count,
        (double)options->min_call_count * options->min_sample_count,
        options->cooldown_seconds > 0});
    return driver->scheduler ? 0 : fail_out_of_memory();
}

void driver_close(struct driver *driver)
{
    while (driver->leases)
        end_lease(driver, driver->leases, nullptr);
    lease_queue_close(&driver->queue);
    scheduler_destroy(driver->scheduler);
    output_classes_clear(&driver->output_classes);
    buffer_clear(&driver->warnings);
    free(driver->pollfds);
    free(driver->query_result);
}

static int finish_opening(struct driver *driver, struct lease *lease)
{
    struct farm *farm = driver->farm;
    lease->known_index =
        farm_identify_device(farm, &get_transport(lease)->peer, &lease->session.host);
    if (lease->known_index < 0)
        return -1;
    struct known_device *device = &farm->devices[lease->known_index];
    device->is_connected = true;
    device->shares_processors = shares_processors(&lease->session.host);
    farm->shares_processors |= device->shares_processors;
    lease->state = LEASE_DEFERRED;
    driver->open_failure_count = 0;
    return 0;
}

static int send_jobs(struct driver *driver, struct lease *lease)
{
    const struct job *job;
    for (int i = 0; (job = scheduler_get_job(driver->scheduler, lease->scheduler_index, i)); i++)
        if (device_session_send_job(&lease->session, job) < 0)
            return -1;
    transport_flush(get_transport(lease));
    lease->activity_time = get_monotonic_seconds();
    return 0;
}

static int report_reply(struct driver *driver, struct lease *lease,
                        const struct measure_reply *reply)
{
    struct job_result result = {reply->outcome == MEASURE_OK             ? JOB_PASSED
                                : reply->outcome == MEASURE_WRONG_RESULT ? JOB_WRONG_RESULT
                                                                         : JOB_FAILED,
                                reply->message,
                                fmax(reply->seconds, 1e-12),
                                reply->is_disturbed,
                                reply->is_isolated,
                                NO_OUTPUT_CLASS};
    if (result.outcome == JOB_PASSED && driver->request->compares_outputs &&
        scheduler_get_job(driver->scheduler, lease->scheduler_index, 0)->kind == JOB_SCREENING &&
        (result.output_class =
             output_classes_find(&driver->output_classes, reply->summary, reply->summary_size)) < 0)
        return -1;
    scheduler_report(driver->scheduler, lease->scheduler_index, &result, get_monotonic_seconds());
    lease->resend_count = 0;
    lease->cooldown_end_time = get_monotonic_seconds() + driver->farm->options.cooldown_seconds;
    driver->progress_time = get_monotonic_seconds();
    return 0;
}

static int receive_measurements(struct driver *driver, struct lease *lease)
{
    struct measure_reply reply;
    int status;
    while ((status = device_session_receive(&lease->session, &reply)) > 0) {
        if (reply.outcome != MEASURE_MODULE_MISSING && reply.outcome != MEASURE_TASK_MISSING) {
            status = report_reply(driver, lease, &reply);
        } else if (lease->resend_count++ < RESENDS_MAX) {
            device_session_restart_jobs(&lease->session, reply.outcome);
            status = send_jobs(driver, lease);
        } else {
            status = fail("the server does not keep the module or the task: %s", reply.message);
        }
        if (status < 0)
            break;
    }
    return status;
}

static int receive_query_result(struct driver *driver, struct lease *lease)
{
    struct session_reply reply;
    int status = session_client_receive(&lease->session.client, &reply);
    if (status <= 0)
        return status;
    if (reply.value.type != TYPE_TEXT)
        return fail("%s returned no string", driver->request->query_function);
    free(driver->query_result);
    return (driver->query_result = strdup(reply.value.text)) ? 0 : fail_out_of_memory();
}

/* The device times a hung kernel itself, so this is for a server that has stopped. */
static double get_reply_timeout(const struct driver *driver, const struct lease *lease)
{
    const struct measurer_options *options = &driver->farm->options;
    if (lease->state == LEASE_OPENING || lease->state == LEASE_QUERYING)
        return OPEN_TIMEOUT;
    if (lease->session.pending_reply_count == 0 || options->timeout_seconds == 0)
        return INFINITY;
    return OPEN_TIMEOUT + options->timeout_seconds * (10 + options->min_sample_count);
}

static int advance_lease(struct driver *driver, struct lease *lease, const struct pollfd *entry)
{
    if (!transport_is_ready(get_transport(lease), entry)) {
        double timeout = get_reply_timeout(driver, lease);
        return get_monotonic_seconds() < lease->activity_time + timeout
                   ? 0
                   : fail("the server did not answer within %g s", timeout);
    }
    lease->activity_time = get_monotonic_seconds();
    if (transport_advance(get_transport(lease)) < 0)
        return -1;
    if (lease->state == LEASE_QUERYING)
        return receive_query_result(driver, lease);
    if (lease->state != LEASE_OPENING)
        return receive_measurements(driver, lease);
    int status = device_session_advance_opening(&lease->session);
    transport_flush(get_transport(lease));
    return status > 0 ? finish_opening(driver, lease) : status;
}

static int activate_lease(struct driver *driver, struct lease *lease)
{
    struct known_device *device = &driver->farm->devices[lease->known_index];
    if (driver->request->query_function) {
        lease->state = LEASE_QUERYING;
        return session_client_send_call(&lease->session.client, lease->session.function, nullptr,
                                        0);
    }
    if (device->shares_processors && driver->farm->waiter_count == 0) {
        driver->progress_time = get_monotonic_seconds();
        return 0;
    }
    if (device->scheduler_index < 0 && (device->scheduler_index = scheduler_add_device(
                                            driver->scheduler, device->relative_time)) < 0)
        return fail_out_of_memory();
    lease->scheduler_index = device->scheduler_index;
    lease->state = LEASE_MEASURING;
    scheduler_connect(driver->scheduler, lease->scheduler_index, get_monotonic_seconds());
    return 0;
}

static void assign_jobs(struct driver *driver, struct lease *lease, double time)
{
    if (lease->state == LEASE_DEFERRED && activate_lease(driver, lease) < 0) {
        fail_lease(driver, lease);
        return;
    }
    if (lease->state != LEASE_MEASURING || lease->session.pending_reply_count > 0)
        return;
    if (time < lease->cooldown_end_time) {
        driver->progress_time = time;
        return;
    }
    int job_count = scheduler_assign(driver->scheduler, lease->scheduler_index, time);
    if (job_count == SCHEDULER_RELEASE) {
        lease_queue_cancel(&driver->queue);
        end_lease(driver, lease, nullptr);
    } else if (job_count > 0 && send_jobs(driver, lease) < 0) {
        fail_lease(driver, lease);
    }
}

static void request_leases(struct driver *driver, double time)
{
    int count =
        driver->request->query_function ? 1 : scheduler_count_needed_leases(driver->scheduler);
    if (count <= 0) {
        lease_queue_cancel(&driver->queue);
        return;
    }
    const struct lease *lease;
    DL_FOREACH (driver->leases, lease)
        count -= lease->state == LEASE_OPENING ? time < lease->activity_time + SLOW_OPEN_SECONDS
                                               : lease->state != LEASE_MEASURING;
    if (time >= driver->request_time)
        lease_queue_request(&driver->queue, count);
}

/* Sets the error message to the reason why no reply is arriving. Returns false if that is normal.
 */
static bool describe_wait(struct driver *driver, double time)
{
    struct lease *lease;
    DL_FOREACH (driver->leases, lease) {
        double seconds = time - lease->activity_time;
        bool is_busy = lease->session.pending_reply_count > 0;
        if (is_busy && seconds < get_grace_period(driver) + WAIT_WARNING_DELAY)
            return false;
        if (is_busy || (lease->state != LEASE_MEASURING && seconds > SLOW_OPEN_SECONDS)) {
            set_error("the device at %s has not answered for %.0f s",
                      get_transport(lease)->peer.text, seconds);
            return true;
        }
    }
    if (driver->open_failure_count > 0 && driver->queue.wait_cause == WAIT_FOR_BUSY_DEVICES)
        set_error("%s", driver->open_error);
    else if (scheduler_has_retries(driver->scheduler))
        set_error("a candidate is to be retried on another device, but %s",
                  driver->queue.wait_reason);
    else
        set_error("%s", driver->queue.wait_reason);
    return true;
}

/* Until a device has worked, a lasting fault is taken for a mistake in the configuration. */
static void check_progress(struct driver *driver, double time)
{
    struct farm *farm = driver->farm;
    double seconds = time - driver->progress_time;
    if (farm->device_count == 0) {
        bool have_all_failed = driver->open_failure_count >= MAX(farm->service_count, 1);
        if (have_all_failed && driver->was_server_unsupported && farm->service_count >= 0) {
            fail_batch(driver, DRIVER_UNSUPPORTED, driver->open_error);
            return;
        }
        if (seconds >= get_grace_period(driver) && !driver->leases &&
            (have_all_failed || driver->queue.wait_cause != WAIT_FOR_BUSY_DEVICES)) {
            describe_wait(driver, time);
            fail_batch(driver, DRIVER_FAILED, get_error_message());
            return;
        }
    }
    bool is_warning_due = driver->wait_warning_time < driver->progress_time ||
                          time > driver->wait_warning_time + WARNING_INTERVAL;
    if (seconds > WAIT_WARNING_DELAY && is_warning_due && describe_wait(driver, time)) {
        add_warning(driver, "waiting: %s", get_error_message());
        driver->wait_warning_time = time;
    }
}

static void report_device_faults(struct driver *driver)
{
    for (int i = 0; i < driver->farm->device_count; i++) {
        struct known_device *device = &driver->farm->devices[i];
        if (device->scheduler_index < 0)
            continue;
        const char *fault = scheduler_get_device_fault(driver->scheduler, device->scheduler_index);
        if (fault && !device->is_fault_reported)
            add_warning(driver, "the device at %s fails candidates that others can run: %s",
                        device->address.text, fault);
        device->is_fault_reported |= fault != nullptr;
    }
}

static void finish_measuring(struct driver *driver, double time)
{
    struct farm *farm = driver->farm;
    for (int i = 0; i < farm->device_count; i++)
        if (farm->devices[i].scheduler_index >= 0)
            farm->devices[i].relative_time =
                scheduler_get_relative_time(driver->scheduler, farm->devices[i].scheduler_index);
    report_device_faults(driver);
    if (*driver->open_error && time > farm->session_warning_time) {
        add_warning(driver, "%s", driver->open_error);
        farm->session_warning_time = time + WARNING_INTERVAL;
    }
    if (driver->request->baseline_seconds > 0 &&
        scheduler_get_error(driver->scheduler, driver->request->candidate_count))
        add_warning(driver,
                    "this batch's times are not scaled, since the best earlier kernel failed: %s",
                    scheduler_get_error(driver->scheduler, driver->request->candidate_count));
    driver->state = DRIVER_RELEASING;
    driver->release_time = time;
    lease_queue_cancel(&driver->queue);
}

static void schedule_work(struct driver *driver, double time)
{
    if (driver->queue.device_count >= 0)
        driver->farm->service_count = driver->queue.device_count;
    if (driver->farm->service_count >= 0)
        scheduler_set_farm_size(driver->scheduler, driver->farm->service_count);
    if (driver->request->query_function ? driver->query_result != nullptr
                                        : scheduler_update(driver->scheduler, time)) {
        finish_measuring(driver, time);
        return;
    }
    struct lease *lease, *next;
    DL_FOREACH_SAFE (driver->leases, lease, next)
        assign_jobs(driver, lease, time);
    request_leases(driver, time);
    if (time - driver->progress_time > WAIT_WARNING_DELAY)
        report_device_faults(driver);
    check_progress(driver, time);
}

/* A session that is still opening is completed, since an unused grant blocks its device. */
static void release_leases(struct driver *driver, double time)
{
    struct lease *lease, *next;
    DL_FOREACH_SAFE (driver->leases, lease, next)
        if (lease->state != LEASE_OPENING)
            end_lease(driver, lease, nullptr);
    if ((!driver->leases && driver->queue.request_count == 0) ||
        time > driver->release_time + RELEASE_TIMEOUT)
        driver->state = DRIVER_FINISHED;
}

static void poll_connections(struct driver *driver, int wakeup_fd)
{
    size_t count = driver->lease_count + LEASE_QUEUE_POLLFD_COUNT + 1, index = 0;
    struct pollfd *entries = reallocarray(driver->pollfds, count, sizeof *entries);
    if (!entries) {
        fail_batch(driver, DRIVER_FAILED, "out of memory");
        return;
    }
    driver->pollfds = entries;
    struct lease *lease, *next;
    DL_FOREACH (driver->leases, lease)
        entries[index++] = transport_get_pollfd(get_transport(lease));
    lease_queue_get_pollfds(&driver->queue, &entries[index]);
    entries[count - 1] = (struct pollfd){wakeup_fd, POLLIN};
    if (poll(entries, count, TICK_MILLISECONDS) < 0)
        return;
    if (entries[count - 1].revents)
        wakeup_fd_clear(wakeup_fd);
    index = 0;
    DL_FOREACH_SAFE (driver->leases, lease, next)
        if (advance_lease(driver, lease, &entries[index++]) < 0)
            fail_lease(driver, lease);
    lease_queue_advance(&driver->queue, &entries[index]);
}

void driver_step(struct driver *driver, int wakeup_fd)
{
    if (driver->state == DRIVER_MEASURING)
        schedule_work(driver, get_monotonic_seconds());
    if (driver->state == DRIVER_RELEASING)
        release_leases(driver, get_monotonic_seconds());
    if (driver->state == DRIVER_MEASURING || driver->state == DRIVER_RELEASING)
        poll_connections(driver, wakeup_fd);
}
