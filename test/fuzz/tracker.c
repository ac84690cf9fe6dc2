/* Feeds arbitrary bytes to a tracker from up to four peers, whose inputs 0xff separates. */
#include "fuzz.h"

#include "base/log.h"
#include "roles/tracker/connection.h"
#include "roles/tracker/report.h"

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    struct tracker tracker = {};
    int writers[4];
    size_t peer_count = 0;
    log_open("tracker", true, false);
    run_loop_iterations(0);
    for (const char *end = data + size; data < end && peer_count < COUNT(writers); peer_count++) {
        const char *separator = memchr(data, 0xff, (size_t)(end - data));
        size_t input_size = (size_t)((separator ? separator : end) - data);
        connection_serve(&tracker, open_socket_with_data(data, input_size, &writers[peer_count]));
        data = separator ? separator + 1 : end;
    }
    run_loop_iterations(1);
    json_decref(report_encode_status(&tracker));
    while (peer_count > 0)
        close(writers[--peer_count]);
    while (tracker.peers)
        run_loop_iterations(1);
    json_decref(report_encode_status(&tracker));
    while (tracker.registry.devices)
        registry_remove_device(&tracker.registry, tracker.registry.devices);
    while (tracker.queues.queues) {
        if (!queue_is_empty(tracker.queues.queues))
            abort();
        queue_delete(tracker.queues.queues);
    }
    if (tracker.registry.pools || tracker.registry.name_groups || tracker.registry.devices_by_id)
        abort();
    return 0;
}
