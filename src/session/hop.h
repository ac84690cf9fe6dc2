/* The session constructors that reach a second server through this one. */
#pragma once

#include "session/state.h"

/*
 * Both relay the whole session, the reply to InitServer included, and return its enum session_end.
 * They fail only before the first packet is relayed.
 */
int serve_hop(struct session *session, const struct value *args, int count); /* rpc.Connect */
/* rpc.PopenSession, whose argument is the server's executable, or its path. */
int serve_popen(struct session *session, const struct value *args, int count);
