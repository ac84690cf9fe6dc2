/* Peeks with pread(), or with tee() into a pipe of its own. */
#include "os/peek.h"

#include <fcntl.h>
#include <sys/stat.h>

bool can_peek(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 &&
           (S_ISFIFO(status.st_mode) ||
            (S_ISREG(status.st_mode) && status.st_size > 0 && lseek(fd, 0, SEEK_CUR) >= 0));
}

ssize_t peek_input(int fd, void *data, size_t size)
{
    off_t offset = lseek(fd, 0, SEEK_CUR);
    if (offset >= 0)
        return pread(fd, data, size, offset);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    AUTO_CLOSE int read_end = ends[0], write_end = ends[1];
    ssize_t copied_size = tee(fd, write_end, size, 0);
    return copied_size > 0 ? read(read_end, data, size) : copied_size;
}
