/* Replies to the lines that bootstrap.sh describes. */
#include "board/host/bootstrap.h"

#include "base/error.h"

#include <stdio.h>
#include <sysexits.h>

constexpr size_t OUTPUT_MAX = MIB(64);
constexpr size_t DIRECTORY_ERRORS_MAX = KIB(2);

enum { STATUS_NOT_EXECUTABLE = 126 };

static void send_line(struct bootstrap *bootstrap, const char *text)
{
    buffer_append(&bootstrap->output, text, strcspn(text, "\n"));
    buffer_append(&bootstrap->output, "\n", 1);
}

static int send_agent_names(struct bootstrap *bootstrap, const char *machine)
{
    if (bootstrap->has_script_started)
        return 0;
    bootstrap->has_script_started = true;
    if (agent_files_find(machine, &bootstrap->agents) < 0)
        return -1;
    AUTO_FREE char *names = join_strings(&bootstrap->agents.names, " ");
    send_line(bootstrap, names);
    send_line(bootstrap, bootstrap->work_directory ? bootstrap->work_directory : "");
    return 0;
}

static int send_agent(struct bootstrap *bootstrap, const char *name)
{
    const struct strings *names = &bootstrap->agents.names;
    size_t index = 0, size;
    while (index < names->count && !string_equal(names->items[index], name))
        index++;
    if (index == names->count || buffer_size(&bootstrap->output) > OUTPUT_MAX)
        return fail("the board's shell requested the agent '%.80s', which was not offered", name);
    const char *path = bootstrap->agents.paths.items[index];
    AUTO_FREE char *contents = read_file(path, &size);
    if (!contents)
        return fail("cannot read %s: %m", path);
    AUTO_FREE char *size_text = format_string("%zu", size);
    send_line(bootstrap, size_text);
    buffer_append(&bootstrap->output, contents, size);
    return 0;
}

static void add_directory_error(struct bootstrap *bootstrap, const char *directory,
                                const char *reason)
{
    const char *previous = bootstrap->directory_errors ? bootstrap->directory_errors : "";
    AUTO_FREE char *error = format_string("%s %s", directory, reason);
    if (strstr(previous, error) || strlen(previous) > DIRECTORY_ERRORS_MAX)
        return;
    char *errors = format_string("%s%s%s", previous, *previous ? "; " : "", error);
    free(bootstrap->directory_errors);
    bootstrap->directory_errors = errors;
}

static void add_agent_error(struct bootstrap *bootstrap, const char *status_and_directory)
{
    char *directory;
    long status = strtol(status_and_directory, &directory, 10);
    bootstrap->has_incompatible_agent |= status != EX_DATAERR && status != STATUS_NOT_EXECUTABLE;
    add_directory_error(
        bootstrap, directory + !!*directory,
        status == STATUS_NOT_EXECUTABLE ? "does not let the agent run, and may be mounted noexec"
        : status == EX_DATAERR          ? "received a corrupted copy of the agent"
                                        : "received an agent that does not run on the board");
}

static int handle_script_line(struct bootstrap *bootstrap, const char *line)
{
    const char *argument;
    if (ends_with(line, "\r"))
        return fail("the login command allocates a terminal, which corrupts binary data; remove "
                    "its -t option");
    if ((argument = skip_prefix(line, " machine ")))
        return send_agent_names(bootstrap, argument);
    if ((argument = skip_prefix(line, " send ")))
        return send_agent(bootstrap, argument);
    if ((argument = skip_prefix(line, " unusable ")))
        add_directory_error(bootstrap, argument, "cannot be created, or belongs to another user");
    else if ((argument = skip_prefix(line, " full ")))
        add_directory_error(bootstrap, argument,
                            "cannot store the agent: the disk is full or read-only");
    else if ((argument = skip_prefix(line, " failed ")))
        add_agent_error(bootstrap, argument);
    bootstrap->has_agent_started = string_equal(line, " start");
    return 0;
}

static void record_foreign_line(struct bootstrap *bootstrap)
{
    if (bootstrap->line_size > 0 && !bootstrap->has_script_started)
        snprintf(bootstrap->last_foreign_line, sizeof bootstrap->last_foreign_line, "%.*s",
                 (int)MIN(bootstrap->line_size, sizeof bootstrap->last_foreign_line - 1),
                 bootstrap->line);
}

int bootstrap_receive(struct bootstrap *bootstrap, const char *data, size_t size)
{
    for (size_t i = 0; i < size && !bootstrap->has_agent_started; i++) {
        if (data[i] != '\n') {
            if (bootstrap->line_size < sizeof bootstrap->line - 1)
                bootstrap->line[bootstrap->line_size++] = data[i];
            continue;
        }
        bootstrap->line[bootstrap->line_size] = '\0';
        const char *script_line = skip_prefix(bootstrap->line, bootstrap->token);
        if (!script_line)
            record_foreign_line(bootstrap);
        bootstrap->line_size = 0;
        if (script_line && handle_script_line(bootstrap, script_line) < 0)
            return -1;
    }
    record_foreign_line(bootstrap);
    return 0;
}

const char *bootstrap_get_missing_agent(const struct bootstrap *bootstrap)
{
    bool has_no_usable_agent = bootstrap->agents.names.count == 0 ||
                               (bootstrap->has_incompatible_agent && !bootstrap->has_agent_started);
    return has_no_usable_agent ? bootstrap->agents.missing_path : nullptr;
}

void bootstrap_clear(struct bootstrap *bootstrap)
{
    buffer_clear(&bootstrap->output);
    agent_files_clear(&bootstrap->agents);
    free(bootstrap->directory_errors);
    *bootstrap = (struct bootstrap){};
}
