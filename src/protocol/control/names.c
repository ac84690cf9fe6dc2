/* Claims a stack's name, and connects to the stack that holds one. */
#include "protocol/control/names.h"

#include "base/error.h"
#include "os/socket.h"
#include "os/workdir.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>

#define SYSTEM_DIRECTORY "/run/rpcstack"
/* A stack that is starting, or whose socket was removed, has one again within a second. */
constexpr double SOCKET_SECONDS = 3;
enum { RETRY_MICROSECONDS = 10000, CLAIM_ATTEMPTS = 5 };

static char *get_directory_path()
{
    /* su and sudo pass on another user's variable. */
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    AUTO_FREE char *path = runtime && *runtime ? format_string("%s/rpcstack", runtime) : nullptr;
    struct stat status;
    if (path && (stat(path, &status) == 0 || stat(runtime, &status) == 0) &&
        status.st_uid == geteuid())
        return copy_string(path);
    return format_string("%s/rpcstack-%u", get_temp_directory(), geteuid());
}

static int open_private(const char *path)
{
    struct stat status;
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0)
        return fail_with_code(errno == ENOENT ? ERROR_NOT_RUNNING : ERROR_OTHER,
                              "cannot open %s: %m", path);
    if (status.st_uid != geteuid() || status.st_mode & (S_IWGRP | S_IWOTH))
        return fail("%s is owned or writable by another user; remove it, or set XDG_RUNTIME_DIR",
                    path);
    return take_fd(&fd);
}

char *get_runtime_directory()
{
    AUTO_FREE char *path = get_directory_path();
    if (mkdir(path, 0700) < 0 && errno != EEXIST)
        return fail_null("cannot create %s: %m", path);
    AUTO_CLOSE int fd = open_private(path);
    return fd < 0 ? nullptr : copy_string(path);
}

/* Uses the real path if it fits, since tmpfile cleaners skip a socket listed under that path. */
static struct sockaddr_un get_socket_address(int directory, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    AUTO_FREE char *indirect = get_descriptor_path(directory), *real = realpath(indirect, nullptr);
    if (!real || snprintf(address.sun_path, sizeof address.sun_path, "%s/%s.sock", real, name) >=
                     (int)sizeof address.sun_path)
        snprintf(address.sun_path, sizeof address.sun_path, "%s/%s.sock", indirect, name);
    return address;
}

static bool is_claimed(int directory, const char *name)
{
    AUTO_FREE char *file = format_string("%s.lock", name);
    AUTO_CLOSE int lock = openat(directory, file, O_RDONLY | O_CLOEXEC);
    return lock >= 0 && flock(lock, LOCK_SH | LOCK_NB) < 0;
}

static int connect_to_socket(int directory, const char *name, double timeout)
{
    struct sockaddr_un address = get_socket_address(directory, name);
    for (double deadline = get_monotonic_seconds() + SOCKET_SECONDS;
         get_monotonic_seconds() < deadline; usleep(RETRY_MICROSECONDS)) {
        AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        set_socket_timeout(fd, timeout);
        if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0)
            return take_fd(&fd);
        if (errno != ENOENT && errno != ECONNREFUSED)
            return fail("cannot reach the stack named %s: %m", name);
        if (!is_claimed(directory, name))
            return fail_with_code(ERROR_NOT_RUNNING, "no stack named %s is running", name);
    }
    return fail("a stack named %s is running, but has no control socket", name);
}

int name_connect(const char *name, bool includes_system, double timeout)
{
    AUTO_FREE char *path = get_directory_path();
    AUTO_CLOSE int own = open_private(path);
    int fd = own < 0 ? -1 : connect_to_socket(own, name, timeout);
    if (fd >= 0 || get_error_code() != ERROR_NOT_RUNNING)
        return fd;
    AUTO_CLOSE int system =
        includes_system ? open(SYSTEM_DIRECTORY, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (system < 0 && (!includes_system || errno != EACCES))
        return fail_with_code(ERROR_NOT_RUNNING, "no stack named %s is running", name);
    if ((system >= 0 && (fd = connect_to_socket(system, name, timeout)) >= 0) || errno != EACCES)
        return fd;
    return fail_with_code(ERROR_NOT_RUNNING,
                          "no stack of yours named %s is running; only root can query the system's",
                          name);
}

static int acquire_lock(int directory, const char *name)
{
    AUTO_FREE char *file = format_string("%s.lock", name);
    /* is_claimed() holds the lock briefly, and a stack that exits removes the file. */
    for (int attempt = 0; attempt < CLAIM_ATTEMPTS; attempt++, usleep(RETRY_MICROSECONDS)) {
        AUTO_CLOSE int lock = openat(directory, file, O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
        struct stat status;
        if (lock < 0)
            return fail("cannot claim the name %s: %m", name);
        if (flock(lock, LOCK_EX | LOCK_NB) == 0 && fstat(lock, &status) == 0 && status.st_nlink > 0)
            return take_fd(&lock);
    }
    return fail("a stack named %s is already running; stop it with `rpcstack down`, or give this "
                "one another --name",
                name);
}

static int create_listener(int directory, const char *name)
{
    struct sockaddr_un address = get_socket_address(directory, name);
    unlink(address.sun_path); /* left by a stack that was killed */
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        chmod(address.sun_path, 0600) < 0 || listen(fd, SOMAXCONN) < 0)
        return fail("cannot create the control socket: %m");
    return take_fd(&fd);
}

int name_claim(const char *name, struct name_claim *claim)
{
    AUTO_FREE char *path = get_runtime_directory();
    *claim = (struct name_claim){name, path ? open_private(path) : -1, -1, -1};
    flock(claim->directory, LOCK_SH | LOCK_NB); /* systemd-tmpfiles skips a locked directory */
    if (claim->directory >= 0 && (claim->lock = acquire_lock(claim->directory, name)) >= 0 &&
        (claim->listener = create_listener(claim->directory, name)) >= 0)
        return 0;
    name_release(claim);
    return -1;
}

static bool holds_lock(const struct name_claim *claim)
{
    struct stat status;
    return fstat(claim->lock, &status) == 0 && status.st_nlink > 0;
}

bool name_is_reachable(const struct name_claim *claim)
{
    AUTO_FREE char *socket = format_string("%s.sock", claim->name);
    return holds_lock(claim) && faccessat(claim->directory, socket, F_OK, 0) == 0;
}

void name_release(struct name_claim *claim)
{
    AUTO_FREE char *socket = format_string("%s.sock", claim->name),
                   *lock = format_string("%s.lock", claim->name);
    if (holds_lock(claim)) { /* otherwise the files belong to another stack */
        unlinkat(claim->directory, socket, 0);
        unlinkat(claim->directory, lock, 0);
    }
    close_fd(&claim->listener);
    close_fd(&claim->lock);
    close_fd(&claim->directory);
}
