/* Holds new connections until their handshake is complete or times out. */
#include "protocol/tvm/handshake_listener.h"

#include "base/error.h"

#include <utlist.h>

enum { PENDING_COUNT_MAX = 256 }; /* a new connection then evicts the oldest */
constexpr double HANDSHAKE_TIMEOUT_SECONDS = 10;

struct pending_connection {
    struct handshake_reader reader;
    struct pending_connection *prev, *next;
};

static struct {
    struct listener listener;
    struct pending_connection *pending_connections;
    size_t pending_count;
    void (*on_handshake)(int fd, const struct handshake *);
} state;

static void reject_connection(int fd, const char *reason)
{
    union address peer = get_peer_address(fd);
    set_error("rejected %s: %s", address_format(&peer).text, reason);
    listener_log_error(&state.listener, get_error_message());
    close(fd);
}

void handshake_listener_reject(int fd, enum handshake_code code, const char *reason)
{
    handshake_reject(fd, code);
    reject_connection(fd, reason);
}

static int remove_pending(struct pending_connection *pending)
{
    int fd = pending->reader.watcher.fd;
    handshake_reader_cancel(&pending->reader);
    DL_DELETE(state.pending_connections, pending);
    state.pending_count--;
    free(pending);
    return fd;
}

static void on_handshake_read(struct handshake_reader *reader, const struct handshake *handshake)
{
    bool has_sent_data =
        reader->size > 0; /* health checks connect and close, and need no log line */
    int fd = remove_pending(CONTAINER_OF(reader, struct pending_connection, reader));
    if (handshake)
        state.on_handshake(fd, handshake);
    else if (has_sent_data)
        reject_connection(fd, get_error_message());
    else
        close(fd);
}

static void on_connection(int fd)
{
    if (state.pending_count == PENDING_COUNT_MAX)
        reject_connection(remove_pending(state.pending_connections),
                          "too many connections have no handshake yet, and this is the oldest");
    struct pending_connection *pending = NEW(struct pending_connection);
    DL_APPEND(state.pending_connections, pending);
    state.pending_count++;
    handshake_reader_start(&pending->reader, fd, HANDSHAKE_TIMEOUT_SECONDS, on_handshake_read);
    ev_invoke(event_loop, &pending->reader.watcher,
              EV_READ); /* the handshake has usually arrived */
}

int handshake_listener_open(int listener, const struct settings *settings,
                            void (*on_handshake)(int fd, const struct handshake *))
{
    state.on_handshake = on_handshake;
    return listener_open(&state.listener, listener, settings->allow, settings->keep_alive,
                         on_connection);
}

void handshake_listener_close()
{
    listener_close(&state.listener);
    while (state.pending_connections)
        close(remove_pending(state.pending_connections));
}
