/* Loads a shard's share of a saved state, which any number of shards may have written. */
#pragma once

#include "vars/checkpoint/catalog.h"
#include "vars/store/store.h"

struct shard_position {
    size_t index, count; /* both 0 while unknown */
};

/* A hash table of the variables that resharding has assigned to other shards. */
struct relocation {
    char *name;
    size_t shard_index;
    UT_hash_handle hh;
};

/* Fails unless the catalog has every file that the shard needs. */
int restore_check_files(const struct catalog *catalog, const struct state *state,
                        struct shard_position position);
/*
 * Replaces the store's variables and *relocations, or fails and leaves the store empty. Returns
 * whether the store now equals one file.
 */
int restore_state(const struct catalog *catalog, const struct state *state,
                  struct shard_position position, struct store *store,
                  struct relocation **relocations);

/* Fails for a relocated variable, which a declaration at a named endpoint would otherwise shadow.
 */
int relocations_check_name(struct relocation *relocations, const char *name);
void relocations_clear(struct relocation **relocations);
