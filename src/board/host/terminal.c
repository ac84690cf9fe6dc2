/* Checks whether the supervisor is in the foreground, and serialises prompts with a file lock. */
#include "board/host/terminal.h"

#include "protocol/control/names.h"

#include <fcntl.h>
#include <sys/file.h>

pid_t terminal_get_foreground_group()
{
    AUTO_CLOSE int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    pid_t group = getpgid(getppid());
    return terminal >= 0 && tcgetpgrp(terminal) == group ? group : 0;
}

int terminal_try_lock()
{
    AUTO_FREE char *directory = get_runtime_directory();
    AUTO_CLOSE int lock =
        open(directory ? directory : "/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return flock(lock, LOCK_EX | LOCK_NB) < 0 ? -1 : take_fd(&lock);
}
