/* Distinguishes orphans from children, and records which directories to sweep. */
#include "supervisor/orphans.h"

#include "os/process.h"
#include "os/workdir.h"

#include <signal.h>
#include <utlist.h>

static struct {
    struct stack *stack;
    pid_t *inherited; /* children from before exec, such as a shell's >(tee log) */
    size_t inherited_count;
    struct strings directories; /* work directories that need a sweep */
} orphans;

static bool record_inherited_child(pid_t pid)
{
    orphans.inherited =
        check_allocation(reallocarray(orphans.inherited, orphans.inherited_count + 1, sizeof pid));
    orphans.inherited[orphans.inherited_count++] = pid;
    return true;
}

static bool is_known_process(pid_t pid)
{
    for (size_t i = 0; i < orphans.inherited_count; i++)
        if (orphans.inherited[i] == pid)
            return true;
    const struct child *child;
    DL_FOREACH (orphans.stack->children, child)
        if (child->process.pid == pid)
            return true;
    return is_shared_daemon(pid);
}

void orphans_open(struct stack *stack)
{
    orphans.stack = stack;
    kill_children(0, record_inherited_child);
    adopt_orphans();
}

static void record_work_directory(const struct child *child)
{
    const char *work_directory = child->spec->settings.work_dir;
    const char *directory = work_directory ? work_directory : get_temp_directory();
    if (is_server_role(child->spec->role) && !strings_contain(&orphans.directories, directory))
        strings_add(&orphans.directories, directory);
}

static void sweep_recorded_directories()
{
    for (size_t i = 0; i < orphans.directories.count; i++)
        workdir_sweep(orphans.directories.items[i]);
    strings_clear(&orphans.directories);
}

void orphans_sweep_directories()
{
    const struct child *child;
    DL_FOREACH (orphans.stack->children, child)
        record_work_directory(child);
    sweep_recorded_directories();
}

void orphans_record_unclean_exit(const struct child *child)
{
    orphans.stack->has_orphans = true;
    record_work_directory(child);
}

void orphans_kill()
{
    orphans.stack->has_orphans = kill_children(SIGKILL, is_known_process) > 0;
    if (!orphans.stack->has_orphans)
        sweep_recorded_directories();
}
