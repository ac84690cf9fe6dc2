/* The handshake that opens a session: a magic number and a key from each side. */
#pragma once

#include "base/loop.h"

enum handshake_code {
    HANDSHAKE_MAGIC = 0xff271, /* also the reply that accepts */
    HANDSHAKE_DUPLICATE,
    HANDSHAKE_MISMATCH,
};

enum { HANDSHAKE_HEADER_SIZE = 8, HANDSHAKE_KEY_MAX = 1024 };

/* Such as "client:KEY -timeout=10". */
struct handshake {
    char key[HANDSHAKE_KEY_MAX + 1];
    char name[HANDSHAKE_KEY_MAX + 1]; /* the first word, without "client:" or "server:" */
    bool from_server;
    double timeout, idle_timeout; /* 0 if there is none */
};

/*
 * Returns how many more bytes are needed, 0 once *handshake is filled in, or -1. Never requests a
 * byte that belongs to the session.
 */
ssize_t handshake_parse(const char *data, size_t size, struct handshake *handshake);

/* These write to a new connection, whose send buffer is empty. */
void handshake_send(int fd, const char *key);
void handshake_reject(int fd, enum handshake_code code);

struct handshake_reader {
    /* With a nullptr handshake, get_error_message() has the cause. The caller keeps the descriptor.
     */
    void (*on_done)(struct handshake_reader *, const struct handshake *);
    ev_io watcher;
    ev_timer deadline;
    size_t size;
    char data[HANDSHAKE_HEADER_SIZE + HANDSHAKE_KEY_MAX];
};

/* Reads the peer's handshake on the loop. A timeout of 0 is none. */
void handshake_reader_start(struct handshake_reader *reader, int fd, double timeout,
                            void (*on_done)(struct handshake_reader *, const struct handshake *));
void handshake_reader_cancel(struct handshake_reader *reader);
