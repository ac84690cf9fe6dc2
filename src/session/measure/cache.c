/* Modules stay in the worker's memory. Tasks are appended to a memory file of the server's. */
#include "session/measure/cache.h"

#include "base/error.h"
#include "os/memory.h"
#include "session/measure/job.h"

#include <sys/mman.h>

constexpr size_t MODULE_CACHE_SIZE_MAX = MIB(32);
constexpr size_t TASK_CACHE_SIZE_MAX = MIB(128);
enum { MEMORY_PER_CACHE_BYTE = 32 };

int module_cache_update(struct module_cache *cache, uint64_t id, struct span contents,
                        struct span *module)
{
    struct cached_module *modules = cache->modules;
    size_t index = 0;
    while (index < COUNT(cache->modules) - 1 && modules[index].id != id)
        index++;
    struct cached_module found = modules[index];
    *module = (struct span){};
    if (contents.size > 0) {
        char *copy = malloc(contents.size);
        if (!copy)
            return fail("cannot allocate %zu bytes for a module", contents.size);
        free((void *)found.contents.data);
        found =
            (struct cached_module){id, {memcpy(copy, contents.data, contents.size), contents.size}};
    } else if (found.id != id) {
        return 0;
    }
    memmove(modules + 1, modules, index * sizeof *modules);
    modules[0] = found;
    *module = found.contents;
    for (size_t i = 1, size = found.contents.size; i < COUNT(cache->modules); i++)
        if ((size += modules[i].contents.size) > MODULE_CACHE_SIZE_MAX) {
            free((void *)modules[i].contents.data);
            modules[i].contents = (struct span){};
        }
    return 0;
}

/* A record is one page with this header, and then the task's pages. Uploaded code can damage it. */
struct record_header {
    uint64_t id, size, hash;
};

static uint64_t get_record_size(uint64_t task_size)
{
    uint64_t page_size = (uint64_t)getpagesize();
    return page_size + roundup(task_size, page_size);
}

static void unmap_task(struct mapped_task *task)
{
    if (task->contents.data)
        munmap((void *)task->contents.data, task->contents.size);
    *task = (struct mapped_task){};
}

static void find_task(int file, uint64_t id, struct mapped_task *task)
{
    struct record_header header;
    uint64_t file_size = (uint64_t)MAX(lseek(file, 0, SEEK_END), 0);
    for (uint64_t offset = 0; pread(file, &header, sizeof header, (off_t)offset) == sizeof header;
         offset += get_record_size(header.size)) {
        if (header.size > file_size || offset + get_record_size(header.size) > file_size)
            return;
        void *data = header.id == id ? mmap(nullptr, (size_t)header.size, PROT_READ, MAP_SHARED,
                                            file, (off_t)offset + getpagesize())
                                     : MAP_FAILED;
        if (data == MAP_FAILED)
            continue;
        *task = (struct mapped_task){id, {data, (size_t)header.size}};
        if (hash_bytes(data, task->contents.size) == header.hash)
            return;
        unmap_task(task);
    }
}

static void store_task(int file, off_t offset, uint64_t id, struct span contents,
                       struct mapped_task *task)
{
    struct record_header header = {id, contents.size, hash_bytes(contents.data, contents.size)};
    if (ftruncate(file, offset + (off_t)get_record_size(contents.size)) == 0 &&
        pwrite(file, &header, sizeof header, offset) == sizeof header &&
        lseek(file, offset + getpagesize(), SEEK_SET) >= 0 &&
        write_all(file, contents.data, contents.size) == 0)
        find_task(file, id, task);
}

int task_cache_update(int cache_file, uint64_t id, struct span contents, struct mapped_task *task)
{
    unmap_task(task);
    find_task(cache_file, id, task);
    if (task->contents.data || contents.size == 0)
        return 0;
    uint64_t memory_size = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize();
    uint64_t limit = MIN(TASK_CACHE_SIZE_MAX, memory_size / MEMORY_PER_CACHE_BYTE);
    uint64_t size = get_record_size(contents.size), end = (uint64_t)lseek(cache_file, 0, SEEK_END);
    if (size <= limit && end <= limit - size)
        store_task(cache_file, (off_t)end, id, contents, task);
    if (size <= limit && !task->contents.data) /* the cache is full or damaged */
        store_task(cache_file, 0, id, contents, task);
    if (!task->contents.data) {
        AUTO_CLOSE int private_file = create_memory_file("task", 0);
        store_task(private_file, 0, id, contents, task);
    }
    return task->contents.data ? 0 : fail("cannot store a task of %zu bytes: %m", contents.size);
}
