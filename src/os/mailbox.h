/*
 * Passes a small message through shared memory, but only to a receiver that is polling for it.
 * Any other message must take the socket, so neither side ever needs to be woken. On one host this
 * spares a call the network stack, which is most of its time.
 */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <sys/uio.h>

enum { MAILBOX_CAPACITY = 4088, MAILBOX_SECRET_SIZE = 33 };

struct mailbox {
    _Atomic uint32_t state, size;
    char data[MAILBOX_CAPACITY];
};

struct mailbox_pair {
    struct mailbox requests, replies;
};

/* Creates and maps a pair. A peer needs `secret`, and *fd to be open, to attach to it. */
struct mailbox_pair *mailbox_pair_create(char secret[MAILBOX_SECRET_SIZE], int *fd);
/* Returns nullptr unless this process may open that descriptor, and it has that secret. */
struct mailbox_pair *mailbox_pair_attach(pid_t pid, int fd, const char *secret);
void mailbox_pair_unmap(struct mailbox_pair **pair);

/* From now until mailbox_close(), one message may arrive. */
void mailbox_open(struct mailbox *mailbox);
/* Polls for a few times as long as a system call takes. Returns whether a message has arrived. */
bool mailbox_poll(const struct mailbox *mailbox);
/* Returns the size of the message in `data`, or 0 if none has arrived. */
size_t mailbox_close(struct mailbox *mailbox);

/* Returns false, and has no effect, if the mailbox is closed or the message does not fit. */
bool mailbox_try_send(struct mailbox *mailbox, const struct iovec *parts, size_t count);
