/* The values of the settings. setting_table.h defines them, and raw_settings.h loads them. */
#pragma once

#include "net/address.h"

enum { SETTINGS_MAX = 80 };

/* The value of `cpus` that lets every slot run on all CPUs. */
#define SHARED_CPUS "shared"

/* The unparsed texts, by index in the table; nullptr where a setting is not set. Owns them. */
struct raw_settings {
    char *texts[SETTINGS_MAX];
};

struct settings {
    struct raw_settings raw; /* the strings below point into it */

    struct endpoint host, tracker, custom_addr;
    long long port, port_end, web_port, slots, web, vars, shards, ranks, memory_limit, parent;
    const char *config, *name, *allow, *allow_origin, *allow_host, *key, *runtime, *work_dir,
        *load_library;
    const char *cpus, *env, *command, *stop_command, *mode, *checkpoint_dir, *log_file, *log_format;
    const char *example_rpc, *via, *ssh, *adb, *data_dir, *keep, *recover_command;
    double max_session, idle_timeout, keep_alive, start_timeout, hang_timeout, join_timeout, grace;
    const char *send, *fetch, *shape; /* the last value; get_flag_values() has all */
    const char *output, *inputs, *target, *build_scheduler;
    long long threads;
    double timeout, recover_after, wait_timeout, run_timeout, time;
    bool through_proxy, no_fork, silent, detach, json, watch, keep_all, wait;
};
