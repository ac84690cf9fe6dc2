/* The effect of each kind of change on the store. */
#pragma once

#include "vars/store/change.h"

/* Fails if a declaration is invalid, or conflicts with the existing variable of its name. */
int store_check_declaration(const struct store *store, const struct request *request);

/*
 * Applies and frees the change. Returns whether it modified the store, or -1, which only a
 * declaration can. A send is applied at once, so the store must hold no other gradient.
 */
int store_apply_change(struct store *store, struct change *change);
