/* Detects that a peer has closed its connection, without reading what it sent. */
#pragma once

#include "base/loop.h"

struct hangup {
    void (*on_hangup)(struct hangup *); /* called once; may free it */
};

/* Call it once, before hangup_watch(). */
int hangups_open();
int hangup_watch(struct hangup *hangup, int fd, void (*on_hangup)(struct hangup *));
/* Call it before the socket is closed or passed on. */
void hangup_unwatch(int fd);
