/* The program that is copied to a board. It exits when its standard streams close. */
#include "base/error.h"
#include "base/log.h"
#include "board/agent/c_library.h"
#include "board/agent/serve.h"
#include "board/agent/store.h"
#include "config/lists.h"
#include "config/raw_settings.h"
#include "os/workdir.h"
#include "runtime/builtin/linking.h"
#include "session/worker/worker.h"

#include <signal.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <sysexits.h>

#define ENVIRONMENT_SET_FLAG "--environment-set"

enum { CONFIG_TIMEOUT_SECONDS = 8 };

/* `name` ends with the digest of the file that the host sent. */
static int verify_own_digest(const char *name)
{
    struct digest digest;
    bool is_intact = digest_compute_file(executable_path, &digest, &(uint64_t){0}) == 0 &&
                     ends_with(name, digest.text);
    return is_intact ? EXIT_SUCCESS : EX_DATAERR;
}

static int apply_environment()
{
    AUTO_FREE char *assignments = agent_config_receive_environment(STDIN_FILENO);
    static struct strings variables;
    if (!assignments || parse_assignments(assignments, &variables) < 0)
        return -1;
    if (variables.count == 0)
        return 0;
    for (size_t i = 0; i < variables.count; i++)
        putenv(variables.items[i]);
    execl(executable_path, executable_path, ENVIRONMENT_SET_FLAG, (char *)nullptr);
    return fail("cannot execute %s again: %m", executable_path);
}

/* A phone has no /tmp, and a hardened board's may be noexec. The store is always usable. */
static void choose_work_directory(struct raw_settings *settings)
{
    struct statvfs mount;
    const char *temporary = get_temp_directory();
    if (!raw_settings_has_value(settings, "work-dir"))
        raw_settings_set(settings, "work-dir",
                         access(temporary, W_OK) == 0 && statvfs(temporary, &mount) == 0 &&
                                 !(mount.f_flag & ST_NOEXEC)
                             ? temporary
                             : store_get_directory());
}

/* The keeper is the agent's parent. Each of the two cleans up if the other is killed. */
static int run_keeper(pid_t agent_pid, const struct raw_settings *settings)
{
    int status = 0;
    set_process_name("keeper");
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    for (pid_t reaped = 0; reaped >= 0 && reaped != agent_pid;)
        reaped = wait(&status);
    while (kill_children(SIGKILL, nullptr) > 0)
        wait(nullptr);
    workdir_sweep(raw_settings_get(settings, "work-dir"));
    workdir_sweep(store_get_directory());
    if (raw_settings_has_value(settings, "data-dir"))
        workdir_sweep(raw_settings_get(settings, "data-dir"));
    return get_shell_status(status);
}

int main(int argc, char **argv)
{
    static struct agent_config config;
    executable_path = argv[0];
    static_libc_symbols = c_library_get_functions();
    if (argc == 4 && string_equal(argv[1], ENTRY_FLAG))
        return entry_run(&worker_entry, (int)strtol(argv[3], nullptr, 10));
    if (argc == 3 && string_equal(argv[1], "--check"))
        return verify_own_digest(argv[2]);
    block_write_signals();
    alarm(CONFIG_TIMEOUT_SECONDS);
    if (((argc != 2 || !string_equal(argv[1], ENVIRONMENT_SET_FLAG)) && apply_environment() < 0) ||
        agent_config_receive(STDIN_FILENO, &config) < 0) {
        log_error("%s", get_error_message());
        return EX_PROTOCOL;
    }
    alarm(0);
    store_open();
    choose_work_directory(&config.settings);
    workdir_sweep(raw_settings_get(&config.settings, "work-dir"));
    adopt_orphans();
    pid_t agent_pid = fork();
    if (agent_pid != 0)
        return agent_pid < 0 ? EX_OSERR : run_keeper(agent_pid, &config.settings);
    set_parent_death_signal(SIGTERM);
    set_process_name("agent");
    return agent_serve(&config);
}
