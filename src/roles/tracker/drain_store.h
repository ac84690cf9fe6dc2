/*
 * Keeps drains across restarts of the tracker and of its stack. The file is named after the host
 * and the port, since that is where the drained servers will register again.
 */
#pragma once

#include "roles/tracker/registry.h"

/* All zero is a store that saves nothing. */
struct drain_store {
    struct registry *registry;
    int port;
    json_t *saved_records; /* what the file holds */
    bool is_dirty;
    double last_save_time;
    char *error; /* why the drains of other stacks' devices are not saved, or nullptr */
};

/* Adds the saved devices to the registry, as lost ones. Fails if the file is corrupt. */
int drain_store_open(struct drain_store *store, struct registry *registry, int port);

void drain_store_save(struct drain_store *store);
/* For changes that peers can cause: saves at once, but at most once a second. */
void drain_store_mark_changed(struct drain_store *store);
/* Saves what drain_store_mark_changed() has postponed. Call it every second. */
void drain_store_flush(struct drain_store *store);

/* Call it when a server has been attached to a device, whose identity may have changed. */
void drain_store_record_attach(struct drain_store *store);
