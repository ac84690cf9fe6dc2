/* Connects to the next server or starts it, and forwards packets in both directions. */
#include "session/hop.h"

#include "base/error.h"
#include "client/session/blocking_calls.h"
#include "os/process.h"
#include "os/socket.h"
#include "protocol/tvm/encode.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>

static char relay_buffer[KIB(256)];

static int fail_server_closed()
{
    return fail("the next server ended the session");
}

static ssize_t receive_some(int server, void *data, size_t size)
{
    ssize_t received = recv(server, data, size, MSG_DONTWAIT);
    if (received < 0) {
        send_quick_ack(server);
        while ((received = recv(server, data, size, 0)) < 0 && errno == EINTR)
            continue;
    }
    return received > 0 ? received : fail_server_closed();
}

static int forward_reply(struct connection *connection, int server)
{
    uint64_t length;
    for (size_t done = 0; done < sizeof length;) {
        ssize_t received = receive_some(server, (char *)&length + done, sizeof length - done);
        if (received < 0)
            return -1;
        done += (size_t)received;
    }
    struct span head = {(const char *)&length, sizeof length};
    connection_begin_reply(connection);
    for (uint64_t remaining = length; remaining > 0 && !connection->is_broken; head.size = 0) {
        ssize_t received =
            receive_some(server, relay_buffer, (size_t)MIN(remaining, sizeof relay_buffer));
        if (received < 0 ||
            connection_write(connection, head, (struct span){relay_buffer, (size_t)received}) < 0)
            connection->is_broken = true;
        remaining -= (uint64_t)received;
    }
    connection_end_reply(connection);
    return connection->is_broken ? -1 : 0;
}

/* If a write fails, the server has sent an exception or closed; forward_reply() handles both. */
static int forward_request(struct connection *connection, int server, int32_t code)
{
    struct packet_header header = {sizeof code + connection->reader.remaining, code};
    struct iovec parts[] = {{&header, sizeof header}, {}};
    do {
        parts[1] = (struct iovec){relay_buffer,
                                  (size_t)MIN(connection->reader.remaining, sizeof relay_buffer)};
        if (packet_read(&connection->reader, relay_buffer, parts[1].iov_len) < 0)
            return -1;
        while (get_parts_size(parts, COUNT(parts)) > 0)
            if (send_parts(server, parts, COUNT(parts), 0) < 0 && errno != EINTR)
                return connection_skip_packet(connection);
    } while (connection->reader.remaining > 0);
    return 0;
}

/* One packet at a time, so that limits, timeouts and exceptions work as in any other session. */
static enum session_end forward_packets(struct connection *connection, int server)
{
    for (bool is_reply_pending = true;;) {
        if (connection_poll(connection, server, !is_reply_pending)) {
            if (forward_reply(connection, server) < 0)
                return connection->is_broken ? END_DISCONNECTED : END_NEXT_SERVER_GONE;
            is_reply_pending = false;
            continue;
        }
        int32_t code;
        if (connection_next_packet(connection, &code) <= 0 ||
            forward_request(connection, server, code) < 0)
            return END_DISCONNECTED;
        if (code == CODE_SHUTDOWN)
            return END_COMPLETED;
        is_reply_pending = true;
    }
}

/* `args` are the next server's session constructor and its arguments. */
static int send_initialization(int server, const struct session *session, const struct value *args,
                               int count)
{
    for (int i = 0; i < count; i++)
        if (args[i].type == TYPE_DESCRIPTOR || args[i].type >= TYPE_OBJECT)
            return fail("TypeError: a session constructor takes no tensors or objects");
    AUTO_PACKET packet;
    packet_begin(&packet, CODE_INIT_SERVER);
    packet_add_string(&packet, session->version->name);
    packet_add_sequence(&packet, session->dialect, args, count);
    return packet_send(&packet, server) < 0 ? fail("cannot send InitServer to the next server: %m")
                                            : 0;
}

/* The server may be busy with another session, so the handshake has no timeout. */
static int connect_to_next_server(const struct endpoint *server, const char *key)
{
    struct session_client client;
    struct session_options options = {key, INFINITY, .skips_initialization = true};
    int fd = session_client_connect(&client, server, &options) < 0
                 ? -1
                 : transport_take_fd(&client.transport);
    session_client_close(&client);
    return fd;
}

int serve_hop(struct session *session, const struct value *args, int count)
{
    if (check_arguments("rpc.Connect", "sis|.*", args, count) < 0)
        return -1;
    if (args[1].integer < 1 || args[1].integer > UINT16_MAX)
        return fail("ValueError: %jd is not a port", (intmax_t)args[1].integer);
    struct endpoint next = {.port = (int)args[1].integer};
    snprintf(next.host, sizeof next.host, "%s", args[0].text);
    int own_count =
        count > 3 && args[3].type != TYPE_TEXT ? 4 : 3; /* 0.9 added a flag for logging */

    AUTO_CLOSE int server = connect_to_next_server(&next, args[2].text);
    if (server < 0 || send_initialization(server, session, args + own_count, count - own_count) < 0)
        return -1;
    return (int)forward_packets(&session->connection, server);
}

/* The program's arguments are the descriptors that it reads and writes. Returns the socket. */
static int spawn_next_server(char *path)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        return fail("cannot create a socket pair: %m");
    AUTO_CLOSE int child_end = pair[1];
    AUTO_FREE char *argument = format_string("%d", child_end);
    fcntl(child_end, F_SETFD, 0);
    if (spawn_program((char *[]){path, argument, argument, nullptr}, -1, false) >= 0)
        return pair[0];
    close(pair[0]);
    return -1;
}

static int write_executable(const char *path, const struct span *contents)
{
    AUTO_CLOSE int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRWXU);
    return file < 0 || write_all(file, contents->data, contents->size) < 0
               ? fail("cannot write %s: %m", path)
               : 0;
}

int serve_popen(struct session *session, const struct value *args, int count)
{
    bool is_path = count > 0 && args[0].type == TYPE_TEXT;
    if (check_arguments("rpc.PopenSession", is_path ? "s" : "b", args, count) < 0)
        return -1;
    AUTO_FREE char *path = resolve_session_path(session, is_path ? args[0].text : "server.minrpc");
    if (!is_path && write_executable(path, args[0].span) < 0)
        return -1;
    AUTO_CLOSE int server = spawn_next_server(path);
    if (server < 0 || send_initialization(server, session, nullptr, 0) < 0)
        return -1;
    return (int)forward_packets(&session->connection, server);
}
