/* The tracker's end of a connection. */
#pragma once

#include "roles/tracker/context.h"

/* Serves the protocol on a new connection. Takes ownership of `fd`. */
void connection_serve(struct tracker *tracker, int fd);
