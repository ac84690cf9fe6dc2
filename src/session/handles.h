/* The handles by which a client refers to objects and memory. No address crosses the wire. */
#pragma once

#include "runtime/native.h"

/* All zero is an empty table. */
struct handle_table {
    struct handle_entry *entries;
    uint64_t issued_count;
};

/* Retains the object. Handles are even and never reused, so a stale one is always detected. */
uint64_t handle_add(struct handle_table *table, void *object);
/* Returns a borrowed reference. TYPE_OBJECT matches any type. */
void *handle_get(struct handle_table *table, uint64_t handle, enum type type);
int handle_remove(struct handle_table *table, uint64_t handle, enum type type);
/* Releases every object, the newest first. */
void handle_table_clear(struct handle_table *table);

/*
 * A session's own function also has a static handle: an odd number that is computed from its name
 * and needs no freeing, so that a board's host can return it without a round trip to the board.
 */
uint64_t get_static_handle(const char *name);
/* `tables` ends with nullptr. Returns nullptr for any other handle. */
const struct native *find_by_static_handle(const struct native *const *tables, uint64_t handle);
