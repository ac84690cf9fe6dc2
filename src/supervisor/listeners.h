/* Gives children their ports before they start. */
#pragma once

#include "net/bind.h"
#include "supervisor/stack.h"

/*
 * Binds a port for a child in the stack's list. If `listener` is not -1, takes ownership of it and
 * uses it instead.
 */
int listeners_bind(struct child *child, int listener);
/* Gives `child` the port of the child that it replaces, if their address settings are equal. */
bool listeners_inherit(struct child *child, const struct child *old);

bool has_same_listen_address(const struct child_spec *a, const struct child_spec *b);
/* A server with a remote tracker learns its listen address only by connecting to that tracker. */
bool binds_own_port(const struct child_spec *spec);
/* The ports that the other children hold or require, even if they are not bound at the moment. */
struct ports *get_reserved_ports(const struct child *child);
