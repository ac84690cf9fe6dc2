/* Input from a board to the host: first as the bootstrap script's lines, then as link frames. */
#include "fuzz.h"

#include "board/host/bootstrap.h"
#include "board/host/session_relay.h"
#include "board/link/link.h"
#include "board/link/tunnel.h"

static void on_data(enum link_channel channel, const char *data, size_t size)
{
    if (channel == LINK_DATA)
        session_relay_receive(data, size);
}

static int on_message(const struct link_message *message)
{
    struct session_record record = message->record;
    if (message->kind == LINK_SESSION_ENDED)
        session_relay_end(&record);
    return message->kind == LINK_FATAL_ERROR ? -1 : 0;
}

static void on_lost()
{
}

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    static const struct link_handlers handlers = {on_data, on_message, tunnel_resume, on_lost};
    static const struct settings settings;
    struct bootstrap bootstrap = {"T"};
    setenv("RPCSTACK_BOARDS", "/absent", true);
    bootstrap_receive(&bootstrap, data, size);
    bootstrap_clear(&bootstrap);

    /* 0xfe separates chunks, which come alternately from the client and from the board. */
    int sockets[2][2];
    run_loop_iterations(0);
    for (int i = 0; i < 2; i++)
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets[i]) < 0)
            abort();
    link_open(sockets[1][0], dup(sockets[1][0]), nullptr, 0, &handlers);
    session_relay_begin(sockets[0][0], &(struct session_params){"id"}, &settings);
    for (size_t index = 0, start = 0; start < size && index < 64; index++) {
        const char *separator = memchr(data + start, 0xfe, size - start);
        size_t end = separator ? (size_t)(separator - data) : size;
        send(sockets[index % 2][1], data + start, end - start, MSG_NOSIGNAL);
        run_loop_iterations(1);
        start = end + 1;
    }
    session_relay_end(&(struct session_record){.text = "ended"});
    link_close();
    close(sockets[0][1]);
    close(sockets[1][1]);
    run_loop_iterations(2);
    return 0;
}
