/* Reads and writes the handshake. */
#include "protocol/tvm/handshake.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/text.h"
#include "os/socket.h"

#include <errno.h>

static int parse_key(struct handshake *handshake)
{
    const char *name = skip_prefix(handshake->key, "server:");
    handshake->from_server = name;
    if (!name)
        name = skip_prefix(handshake->key, "client:");
    /* A server's reply may hold any key. Without a prefix, the name is a space, which matches no
     * key. */
    if (name)
        memcpy(handshake->name, name, strcspn(name, " \t\r\n"));
    else
        handshake->name[0] = ' ';

    AUTO_STRINGS words = split_string(handshake->key, " \t\r\n");
    for (size_t i = 1; i < words.count; i++) {
        const char *value = skip_prefix(words.items[i], "-timeout=");
        if (value && parse_seconds(value, &handshake->timeout) < 0)
            return fail("-timeout in the handshake is not a number of seconds");
        value = skip_prefix(words.items[i], "-idle-timeout=");
        if (value && parse_seconds(value, &handshake->idle_timeout) < 0)
            return fail("-idle-timeout in the handshake is not a number of seconds");
    }
    return 0;
}

ssize_t handshake_parse(const char *data, size_t size, struct handshake *handshake)
{
    int32_t header[2] = {HANDSHAKE_MAGIC, 0};
    memcpy(header, data, size < HANDSHAKE_HEADER_SIZE ? size & ~(size_t)3 : HANDSHAKE_HEADER_SIZE);
    if (header[0] == HANDSHAKE_MISMATCH)
        return fail("the peer has no match for the key");
    if (header[0] == HANDSHAKE_DUPLICATE)
        return fail("the proxy already has a waiting connection with that key");
    if (header[0] != HANDSHAKE_MAGIC)
        return fail("the peer does not use TVM's session protocol");
    if (header[1] < 0 || header[1] > HANDSHAKE_KEY_MAX)
        return fail("the handshake's key of %d bytes is outside the limit of %d", header[1],
                    HANDSHAKE_KEY_MAX);
    size_t length = (size_t)header[1];
    if (size < HANDSHAKE_HEADER_SIZE + length)
        return (ssize_t)(HANDSHAKE_HEADER_SIZE + length - size);
    if (memchr(data + HANDSHAKE_HEADER_SIZE, '\0', length))
        return fail("the handshake's key has a NUL byte");
    *handshake = (struct handshake){};
    memcpy(handshake->key, data + HANDSHAKE_HEADER_SIZE, length);
    return parse_key(handshake);
}

void handshake_send(int fd, const char *key)
{
    char bytes[HANDSHAKE_HEADER_SIZE + HANDSHAKE_KEY_MAX];
    size_t length = strnlen(key, HANDSHAKE_KEY_MAX);
    memcpy(bytes, (int32_t[]){HANDSHAKE_MAGIC, (int32_t)length}, HANDSHAKE_HEADER_SIZE);
    memcpy(bytes + HANDSHAKE_HEADER_SIZE, key, length);
    send(fd, bytes, HANDSHAKE_HEADER_SIZE + length, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void handshake_reject(int fd, enum handshake_code code)
{
    send(fd, &(int32_t){(int32_t)code}, sizeof(int32_t), MSG_DONTWAIT | MSG_NOSIGNAL);
}

void handshake_reader_cancel(struct handshake_reader *reader)
{
    ev_io_stop(event_loop, &reader->watcher);
    ev_timer_stop(event_loop, &reader->deadline);
}

static void finish_read(struct handshake_reader *reader, const struct handshake *handshake)
{
    handshake_reader_cancel(reader);
    reader->on_done(reader, handshake);
}

static void on_readable(struct ev_loop *, ev_io *watcher, int)
{
    struct handshake_reader *reader = CONTAINER_OF(watcher, struct handshake_reader, watcher);
    struct handshake handshake;
    ssize_t needed_size;
    while ((needed_size = handshake_parse(reader->data, reader->size, &handshake)) > 0) {
        ssize_t bytes_read =
            recv(watcher->fd, reader->data + reader->size, (size_t)needed_size, MSG_DONTWAIT);
        if (bytes_read < 0 && errno == EAGAIN) {
            send_quick_ack(watcher->fd);
            return;
        }
        if (bytes_read <= 0) {
            needed_size = fail_with_code(ERROR_CONNECTION_CLOSED,
                                         "the peer closed the connection during the handshake");
            break;
        }
        reader->size += (size_t)bytes_read;
    }
    finish_read(reader, needed_size < 0 ? nullptr : &handshake);
}

static void on_deadline(struct ev_loop *, ev_timer *timer, int)
{
    finish_read(CONTAINER_OF(timer, struct handshake_reader, deadline),
                fail_null("the peer did not finish the handshake"));
}

void handshake_reader_start(struct handshake_reader *reader, int fd, double timeout,
                            void (*on_done)(struct handshake_reader *, const struct handshake *))
{
    reader->on_done = on_done;
    reader->size = 0;
    ev_io_init(&reader->watcher, on_readable, fd, EV_READ);
    ev_io_start(event_loop, &reader->watcher);
    ev_init(&reader->deadline, on_deadline);
    if (timeout > 0)
        timer_arm(&reader->deadline, timeout);
}
