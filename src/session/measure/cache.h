/* Keeps modules and tasks, so that a tuner need not send them again. */
#pragma once

#include "protocol/tvm/measure.h"
#include "runtime/object.h"

/* All zero is an empty one. */
struct module_cache {
    struct cached_module {
        uint64_t id;
        struct span contents;
    } modules[MEASURE_MODULE_CACHE_COUNT]; /* the most recently used first */
};

/* Stores `contents` unless it is empty. Returns the module, which is empty if it is unknown. */
int module_cache_update(struct module_cache *cache, uint64_t id, struct span contents,
                        struct span *module);

/* A read-only mapping. All zero is none. */
struct mapped_task {
    uint64_t id;
    struct span contents;
};

/*
 * Stores `contents` in `cache_file`, which outlives the session, unless it is empty. Replaces
 * `task` with the task of that id, or with none if it is unknown.
 */
int task_cache_update(int cache_file, uint64_t id, struct span contents, struct mapped_task *task);
