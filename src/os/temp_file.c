/* Writes through O_TMPFILE, and links the result. */
#include "os/temp_file.h"

#include "os/workdir.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>

static char temporary_path[PATH_MAX + 32]; /* a path that is truncated here is too long to open */

void temp_file_discard()
{
    unlink(temporary_path);
}

static void discard_and_reraise(int signal)
{
    unlink(temporary_path);
    raise(signal);
}

static void install_signal_handlers()
{
    static const int signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    struct sigaction action = {.sa_handler = discard_and_reraise, .sa_flags = (int)SA_RESETHAND};
    struct sigaction previous;
    for (size_t i = 0; i < COUNT(signals); i++)
        if (sigaction(signals[i], nullptr, &previous) == 0 && previous.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, nullptr);
}

int temp_file_open(const char *final_path)
{
    AUTO_FREE char *directory = get_dirname(final_path);
    snprintf(temporary_path, sizeof temporary_path, "%s.%d.draft", final_path, getpid());
    install_signal_handlers();
    int file = open(directory, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    return file >= 0 || errno != EOPNOTSUPP
               ? file
               : open(temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

int temp_file_commit(int file, const char *final_path)
{
    AUTO_FREE char *source = get_descriptor_path(file);
    struct stat status;
    if (fsync(file) < 0 || fstat(file, &status) < 0)
        return -1;
    if (status.st_nlink == 0) {
        if (linkat(AT_FDCWD, source, AT_FDCWD, final_path, AT_SYMLINK_FOLLOW) == 0)
            return 0;
        /* linkat() cannot replace a file. */
        if (linkat(AT_FDCWD, source, AT_FDCWD, temporary_path, AT_SYMLINK_FOLLOW) < 0)
            return -1;
    }
    return rename(temporary_path, final_path);
}
