/* rpcstack doctor takes each step of a client on each device, and reports the first that fails. */
#include "base/error.h"
#include "base/strings.h"
#include "cli/findings.h"
#include "cli/probe.h"
#include "cli/stack_request.h"
#include "cli/tracker_address.h"
#include "client/session/blocking_calls.h"
#include "client/tracker/messages.h"
#include "client/tracker/tracker_client.h"
#include "os/process.h"

struct doctor {
    struct endpoint tracker;
    double timeout;
    json_t *summary_reply, *device_reply; /* they own the strings of the two arrays */
    struct key_status *keys;
    struct device_record *devices; /* TVM's tracker lists none */
    size_t key_count, device_count;
    struct findings findings;
};

static int report_step(struct doctor *doctor, const char *step, int status)
{
    return findings_add_step(&doctor->findings, step, status);
}

/* A queue outlives its servers, and a request with a mistyped key creates one too. */
static json_t *collect_keys_with_devices(const struct doctor *doctor)
{
    json_t *keys = json_object();
    for (size_t i = 0; i < doctor->key_count; i++)
        if (doctor->keys[i].device_count > 0)
            json_object_set(keys, doctor->keys[i].key, json_null());
    for (size_t i = 0; i < doctor->device_count; i++)
        json_object_set(keys, doctor->devices[i].key, json_null());
    return keys;
}

static int fail_for_unknown_key(json_t *keys)
{
    set_error("no device has this key; the keys that exist are:%s",
              json_object_size(keys) ? "" : " none");
    for (void *item = json_object_iter(keys); item; item = json_object_iter_next(keys, item))
        set_error("%s %s", get_error_message(), json_object_iter_key(item));
    return -1;
}

/* Takes over the request. Returns the reply, which owns the grant's match key. */
static json_t *request_lease(const struct doctor *doctor, json_t *request,
                             struct lease_grant *grant)
{
    json_auto_t *reply = query_tracker(&doctor->tracker, doctor->timeout, request);
    return reply && decode_lease_grant(reply, grant) == 0 ? json_incref(reply) : nullptr;
}

static int connect_to_device(const struct doctor *doctor, const struct lease_grant *grant,
                             struct session_client *client)
{
    /* The session timeout frees the device if this process is suspended. */
    struct session_options options = {grant->match_key, doctor->timeout,
                                      MIN(10 * doctor->timeout, 86400)};
    if (session_client_connect(client, &grant->server, &options) == 0)
        return 0;
    if (get_error_code() == ERROR_UNREACHABLE)
        return fail("%s. The server advertises an address that cannot be reached from here; check "
                    "its --host, its --custom-addr and any firewall",
                    get_error_message());
    if (get_error_code() == ERROR_CONNECTION_CLOSED && client->phase == SESSION_HANDSHAKE)
        return fail("%s. This peer is probably not admitted; the server's log names the --allow "
                    "value to use",
                    get_error_message());
    return -1;
}

/* TVM's servers cannot describe their device, which is no failure. */
static void report_target(struct doctor *doctor, struct session_client *client)
{
    struct value target;
    if (session_client_call_global(client, "rpcstack.device_info", nullptr, 0, &target) == 0 &&
        target.type == TYPE_TEXT)
        findings_set_target(&doctor->findings, target.text);
}

static void test_session(struct doctor *doctor, const struct lease_grant *grant)
{
    struct session_client client;
    bool has_run = false;
    report_step(doctor, "lease", 0);
    if (!report_step(doctor, "connect", connect_to_device(doctor, grant, &client)) &&
        !report_step(doctor, "upload", probe_upload(&client)) &&
        !report_step(doctor, "download", probe_download(&client)) &&
        !report_step(doctor, "tensor", probe_copy_tensor(&client))) {
        int status = probe_run_kernel(&client, &has_run);
        if (has_run || status < 0)
            report_step(doctor, "kernel", status);
        report_target(doctor, &client);
    }
    session_client_close(&client);
}

static int check_health(const struct device_record *device)
{
    const char *error = device->last_error;
    if (device->state == DEVICE_RESTED)
        return fail("the device is rested, since it keeps failing while others of its key succeed; "
                    "the last error: %s",
                    error ? error : "none");
    if (device->lost_at)
        return fail("the device has been %s since %s%s%s", device_state_get_name(device->state),
                    device->lost_at, error ? "; the last error: " : "", error ? error : "");
    return 0;
}

/* Returns false if the device is skipped. */
static bool test_listed_device(struct doctor *doctor, const struct device_record *device)
{
    findings_begin_device(&doctor->findings, device->key, device->name, device->address);
    if (check_health(device) < 0)
        return report_step(doctor, "health", -1);
    if (device_state_is_drained(device->state)) {
        findings_skip_device(&doctor->findings, "the device is drained");
        return false;
    }
    struct lease_grant grant;
    json_auto_t *reply =
        request_lease(doctor, encode_targeted_lease_request(device->number), &grant);
    if (!reply && get_error_code() == ERROR_TIMEOUT) {
        findings_skip_device(&doctor->findings, "the device stayed busy");
        return false;
    }
    if (reply)
        test_session(doctor, &grant);
    else
        report_step(doctor, "lease", -1);
    return true;
}

/* TVM's tracker cannot lease a particular device, but it grants the free ones in rotation. */
static size_t test_unlisted_devices(struct doctor *doctor, const char *key, size_t device_count)
{
    AUTO_STRINGS tested = {};
    for (size_t attempt = 0; attempt < 2 * device_count && tested.count < device_count; attempt++) {
        struct lease_grant grant;
        json_auto_t *reply = request_lease(doctor, encode_lease_request(key, 1), &grant);
        if (!reply)
            break;
        struct label address = endpoint_format(grant.server.host, grant.server.port);
        if (strings_contain(&tested, address.text)) { /* an unused grant would block the device */
            struct session_client client;
            connect_to_device(doctor, &grant, &client);
            session_client_close(&client);
            continue;
        }
        strings_add(&tested, address.text);
        findings_begin_device(&doctor->findings, key, address.text, address.text);
        test_session(doctor, &grant);
    }
    if (tested.count > 0 && tested.count < device_count) {
        AUTO_FREE char *reason = format_string("%zu of the key's %zu devices stayed busy",
                                               device_count - tested.count, device_count);
        findings_begin_device(&doctor->findings, key, nullptr, nullptr);
        findings_skip_device(&doctor->findings, reason);
    }
    return tested.count;
}

static struct key_status find_key_status(const struct doctor *doctor, const char *key)
{
    for (size_t i = 0; i < doctor->key_count; i++)
        if (string_equal(doctor->keys[i].key, key))
            return doctor->keys[i];
    return (struct key_status){key};
}

static void test_key(struct doctor *doctor, const char *key)
{
    size_t device_count = 0, tested_count = 0;
    for (size_t i = 0; i < doctor->device_count; i++)
        if (string_equal(doctor->devices[i].key, key)) {
            device_count++;
            tested_count += test_listed_device(doctor, &doctor->devices[i]);
        }
    struct key_status status = find_key_status(doctor, key);
    bool is_listed = device_count > 0;
    if (!is_listed) {
        device_count = (size_t)status.device_count;
        tested_count = test_unlisted_devices(doctor, key, device_count);
    }
    if (tested_count > 0)
        return;
    if (is_listed || get_error_code() == ERROR_TIMEOUT)
        set_error("all %zu devices stayed busy or drained for %g s, and %d other clients were "
                  "waiting",
                  device_count, doctor->timeout, status.pending_count);
    findings_begin_device(&doctor->findings, key, nullptr, nullptr);
    report_step(doctor, "lease", -1);
}

static int list_devices(struct doctor *doctor)
{
    doctor->summary_reply =
        query_tracker(&doctor->tracker, doctor->timeout, encode_summary_request());
    if (!doctor->summary_reply ||
        decode_summary(doctor->summary_reply, &doctor->keys, &doctor->key_count) < 0)
        return -1;
    doctor->device_reply =
        query_tracker(&doctor->tracker, doctor->timeout, encode_device_list_request());
    if (!doctor->device_reply)
        return -1;
    return decode_device_list(doctor->device_reply, &doctor->devices, &doctor->device_count);
}

static void test_keys(struct doctor *doctor, const char *requested_key)
{
    json_auto_t *keys = collect_keys_with_devices(doctor);
    if (requested_key && json_object_get(keys, requested_key))
        test_key(doctor, requested_key);
    else if (requested_key)
        report_step(doctor, "lease", fail_for_unknown_key(keys));
    else if (json_object_size(keys) == 0)
        report_step(doctor, "lease", fail("no server has registered"));
    else
        for (void *item = json_object_iter(keys); item; item = json_object_iter_next(keys, item))
            test_key(doctor, json_object_iter_key(item));
}

int command_doctor(const struct arguments *arguments)
{
    const struct settings *flags = &arguments->flags;
    struct doctor doctor = {.timeout = flags->timeout};
    if (select_tracker(flags, &doctor.tracker) < 0)
        return get_request_exit_status();
    block_write_signals();
    findings_open(&doctor.findings, endpoint_format(doctor.tracker.host, doctor.tracker.port).text,
                  flags->json);
    if (report_step(&doctor, "summary", list_devices(&doctor)) == 0)
        test_keys(&doctor, select_key(flags));
    free(doctor.keys);
    free(doctor.devices);
    json_decref(doctor.summary_reply);
    json_decref(doctor.device_reply);
    return findings_close(&doctor.findings);
}
