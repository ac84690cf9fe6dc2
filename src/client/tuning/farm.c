/* Recognizes a device when it reconnects. */
#include "client/tuning/farm.h"

#include "base/error.h"
#include "os/cpus.h"

/*
 * Devices behind a proxy share an address, so the same server process is preferred. A server or
 * board that has restarted is recognized by its address alone.
 */
int farm_identify_device(struct farm *farm, const struct label *address,
                         const struct measure_host *host)
{
    int index = -1, best_score = 0;
    for (int i = 0; i < farm->device_count; i++) {
        const struct known_device *device = &farm->devices[i];
        if (device->is_connected || !string_equal(device->address.text, address->text))
            continue;
        bool is_same_boot = string_equal(device->host.boot_id, host->boot_id);
        int score =
            1 + is_same_boot + (is_same_boot && device->host.server_pid == host->server_pid);
        if (score > best_score) {
            best_score = score;
            index = i;
        }
    }
    if (index < 0) {
        struct known_device *devices =
            reallocarray(farm->devices, (size_t)farm->device_count + 1, sizeof *devices);
        if (!devices)
            return fail_out_of_memory();
        farm->devices = devices;
        index = farm->device_count++;
        devices[index] = (struct known_device){*address, .relative_time = 1, .scheduler_index = -1};
    }
    farm->devices[index].host = *host;
    return index;
}

bool shares_processors(const struct measure_host *host)
{
    struct cpus own = get_allowed_cpus(), device;
    static_assert(sizeof device.bits == sizeof host->cpu_mask);
    memcpy(device.bits, host->cpu_mask, sizeof device.bits);
    return cpus_overlap(&own, &device) && string_equal(get_boot_id().text, host->boot_id);
}
