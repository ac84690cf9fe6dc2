/* Without sync_file_range(), Linux would start writeback only at the final fsync(). */
#include "os/writeback.h"

#include <fcntl.h>

constexpr off_t CHUNK_SIZE = MIB(4);

void start_writeback(int file, off_t offset, size_t size)
{
    off_t start = offset / CHUNK_SIZE * CHUNK_SIZE,
          end = (offset + (off_t)size) / CHUNK_SIZE * CHUNK_SIZE;
    if (end > start)
        sync_file_range(file, start, end - start, SYNC_FILE_RANGE_WRITE);
}
