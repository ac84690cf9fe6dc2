/* Maps a client's handles to objects. */
#include "session/handles.h"

#include "base/error.h"

#include <uthash.h>
#include <zlib.h>

struct handle_entry {
    uint64_t handle;
    struct object *object;
    UT_hash_handle hh;
};

uint64_t handle_add(struct handle_table *table, void *object)
{
    struct handle_entry *entry = NEW(struct handle_entry);
    /* Aligned like addresses, for clients that check the alignment of a tensor's data. */
    entry->handle = ++table->issued_count * 256;
    entry->object = object_retain(object);
    HASH_ADD(hh, table->entries, handle, sizeof entry->handle, entry);
    return entry->handle;
}

static struct handle_entry *find_entry(struct handle_table *table, uint64_t handle, enum type type)
{
    struct handle_entry *entry;
    HASH_FIND(hh, table->entries, &handle, sizeof handle, entry);
    if (entry && (type == TYPE_OBJECT || entry->object->type == type))
        return entry;
    return fail_null("%#jx is not the handle of a live %s", (uintmax_t)handle,
                     type == TYPE_FUNCTION ? "function"
                     : type == TYPE_MODULE ? "module"
                     : type == TYPE_TENSOR ? "tensor"
                                           : "object");
}

void *handle_get(struct handle_table *table, uint64_t handle, enum type type)
{
    struct handle_entry *entry = find_entry(table, handle, type);
    return entry ? entry->object : nullptr;
}

static void delete_entry(struct handle_table *table, struct handle_entry *entry)
{
    HASH_DEL(table->entries, entry);
    object_release(entry->object);
    free(entry);
}

int handle_remove(struct handle_table *table, uint64_t handle, enum type type)
{
    struct handle_entry *entry = find_entry(table, handle, type);
    if (entry)
        delete_entry(table, entry);
    return entry ? 0 : -1;
}

void handle_table_clear(struct handle_table *table)
{
    while (table->entries)
        delete_entry(table, ELMT_FROM_HH(table->entries->hh.tbl, table->entries->hh.tbl->tail));
}

uint64_t get_static_handle(const char *name)
{
    return crc32(0, (const Bytef *)name, (uInt)strlen(name)) | 1;
}

const struct native *find_by_static_handle(const struct native *const *tables, uint64_t handle)
{
    for (; handle % 2 && *tables; tables++)
        for (const struct native *native = *tables; native->name; native++)
            if (get_static_handle(native->name) == handle)
                return native;
    return nullptr;
}
