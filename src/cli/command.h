/* The program's commands. Each returns its exit status, or -1 with the cause in
 * get_error_message(). */
#pragma once

#include "base/strings.h"
#include "config/raw_settings.h"

enum { EXIT_USAGE = 2, EXIT_NOT_RUNNING = 3 };

struct arguments {
    const struct command *command;
    struct settings flags;
    struct strings operands;
    struct strings assignments; /* NAME=VALUE for each flag, in order; see get_flag_values() */
};

struct command {
    const char *name;
    const char *operands; /* for the usage line; nullptr if it takes none */
    unsigned scope;       /* of the flags that it takes */
    const char *summary;
    int (*run)(const struct arguments *);
    const char *tvm_flags; /* of the program of TVM's that it replaces, if any */
};

int command_up(const struct arguments *arguments);
int command_run(const struct arguments *arguments);
int command_role(const struct arguments *arguments); /* tracker, server and the like */
int command_exec(const struct arguments *arguments);
int command_tune(const struct arguments *arguments);
int command_check(const struct arguments *arguments);
int command_query(const struct arguments *arguments);
int command_doctor(const struct arguments *arguments);
int command_status(const struct arguments *arguments);
int command_env(const struct arguments *arguments);
int command_down(const struct arguments *arguments);
int command_reload(const struct arguments *arguments);
int command_drain(const struct arguments *arguments);
int command_resume(const struct arguments *arguments);
int command_kick(const struct arguments *arguments);
int command_forget(const struct arguments *arguments);
int command_export(const struct arguments *arguments);
