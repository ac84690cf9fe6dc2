/* The table of commands, and the program's entry. */
#include "base/error.h"
#include "cli/error_report.h"
#include "cli/flags.h"
#include "cli/help.h"
#include "supervisor/launch.h"

#include <fcntl.h>
#include <stdio.h>

#define ROLE_COMMAND_SCOPES (FOR_SUPERVISOR | FOR_SERVICE)
#define STACK_COMMAND_SCOPES                                                                       \
    (FOR_SUPERVISOR | FOR_COMPOSING | FOR_READING | FOR_TRACKER | FOR_SERVER | FOR_VARS)

static const struct command commands[] = {
    {"up", nullptr, STACK_COMMAND_SCOPES | FOR_SERVICE, "start a tracker and servers", command_up},
    {"run", "-- COMMAND [ARGUMENT...]", STACK_COMMAND_SCOPES | FOR_RUN,
     "the same, for as long as a command runs", command_run},
    {"exec", "-- PROGRAM [ARGUMENT...]", FOR_EXEC, "run a program on a leased device",
     command_exec},
    {"tune", "MODEL.onnx", FOR_SUPERVISOR | FOR_READING | FOR_TRACKER | FOR_SERVER | FOR_TUNE,
     "compile, tune and check an ONNX model for a device", command_tune},
    {"tracker", nullptr, ROLE_COMMAND_SCOPES | FOR_TRACKER, "start a tracker", command_role,
     "host port port-end silent"},
    {"server", nullptr, ROLE_COMMAND_SCOPES | FOR_SERVER, "start a server", command_role,
     "host port port-end tracker key custom-addr through-proxy load-library no-fork silent"},
    {"proxy", nullptr, ROLE_COMMAND_SCOPES | FOR_PROXY,
     "start a proxy, for servers that accept no connections", command_role,
     "host port port-end web-port example-rpc tracker"},
    {"vars", nullptr, ROLE_COMMAND_SCOPES | FOR_VARS | FOR_SHARDS, "start the variable service",
     command_role},
    {"query", nullptr, FOR_CLIENT, "print a tracker's servers and queues", command_query,
     "host port"},
    {"status", nullptr, FOR_CONTROL | FOR_STATUS, "show a stack's children, devices and queues",
     command_status},
    {"env", nullptr, FOR_CONTROL, "print a stack's variables again", command_env},
    {"reload", nullptr, FOR_CONTROL, "apply a changed configuration file, and reopen the log",
     command_reload},
    {"drain", "[DEVICE...]", FOR_CONTROL | FOR_DRAIN,
     "let devices finish their sessions and take no more", command_drain},
    {"resume", "[DEVICE...]", FOR_CONTROL, "undo drain, and return rested devices to use",
     command_resume},
    {"kick", "DEVICE...", FOR_CONTROL, "end the sessions of devices", command_kick},
    {"forget", "[DEVICE...]", FOR_CONTROL, "remove lost devices from the list", command_forget},
    {"down", nullptr, FOR_CONTROL, "stop a stack, and wait until it has exited", command_down},
    {"check", nullptr, STACK_COMMAND_SCOPES | FOR_SERVICE,
     "validate a configuration; start nothing", command_check},
    {"doctor", nullptr, FOR_CLIENT | FOR_DOCTOR, "test a tracker and its devices end to end",
     command_doctor},
    {"export", "[FILE]", FOR_EXPORT, "write a checkpoint as safetensors, or list the checkpoints",
     command_export},
    {},
};

/* Opens /dev/null on any closed standard descriptor, which a socket would otherwise get. */
static void open_standard_streams()
{
    int fd;
    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
        continue;
    close_fd(&fd);
}

static int run_command(const struct command *command, char **words)
{
    AUTO_RAW_SETTINGS raw = {};
    AUTO_STRINGS operands = {}, assignments = {};
    enum parse_result result = flags_parse(command, words, &raw, &operands, &assignments);
    if (raw_settings_get(&raw, "parent"))
        enable_error_line();
    if (result == PARSE_HELP)
        return print_command_help(command);
    if (result == PARSE_ERROR)
        return report_error(EXIT_USAGE);
    struct arguments arguments = {
        .command = command, .operands = operands, .assignments = assignments};
    settings_load(&arguments.flags, &raw);
    loop_open(EVBACKEND_POLL);
    int status = command->run(&arguments);
    settings_clear(&arguments.flags);
    if (status >= 0 && fflush(stdout) != 0)
        status = fail("cannot write the output: %m");
    return status < 0 ? report_error(EXIT_FAILURE) : status;
}

static const struct command *find_command(const char *name)
{
    for (const struct command *command = commands; command->name; command++)
        if (string_equal(command->name, name))
            return command;
    return fail_null("unknown %s '%s'; see rpcstack --help", *name == '-' ? "flag" : "command",
                     name);
}

int main(int argc, char **argv)
{
    if (argc == 4 && string_equal(argv[1], ENTRY_FLAG) && entry_find(argv[2]))
        return entry_run(entry_find(argv[2]), (int)strtol(argv[3], nullptr, 10));
    open_standard_streams();
    if (argc < 2) {
        print_command_list(commands, stderr);
        return EXIT_USAGE;
    }
    if (string_equal(argv[1], "--version"))
        return puts("rpcstack " RPCSTACK_VERSION) < 0;
    if (string_equal(argv[1], "help"))
        return print_help(commands, argv[2] && is_help_flag(argv[2]) ? nullptr : argv[2]);
    bool is_help_request = is_help_flag(argv[1]);
    if (is_help_request && argc == 2)
        return print_command_list(commands, stdout);
    const struct command *command = find_command(argv[1 + is_help_request]);
    if (!command)
        return report_error(EXIT_USAGE);
    return is_help_request ? print_command_help(command) : run_command(command, argv + 2);
}
