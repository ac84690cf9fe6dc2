/* Encodes the calls, counts their replies, and polls. */
#include "cli/exec/calls.h"

#include "base/error.h"
#include "client/session/blocking_calls.h"
#include "os/process.h"

/* timeout(1) signals its child and then its process group, so one request can arrive twice. */
constexpr double DUPLICATE_SIGNAL_SECONDS = 0.5;

int exec_client_find_function(struct exec_client *client)
{
    if (session_client_find_function(&client->session, EXEC_FUNCTION, &client->function) < 0)
        return -1;
    return client->function ? 0
                            : fail("the server at %s cannot run programs: it is TVM's own, or "
                                   "older than rpcstack 0.3",
                                   client->session.transport.peer.text);
}

int exec_client_watch_signals(struct exec_client *client)
{
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t signals;
    sigemptyset(&signals);
    struct sigaction action;
    for (size_t i = 0; i < COUNT(numbers); i++)
        if (sigaction(numbers[i], nullptr, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&signals, numbers[i]);
    block_write_signals();
    client->signal_fd = signal_fd_open(&signals);
    return client->signal_fd < 0 ? -1 : 0;
}

int exec_client_send(struct exec_client *client, enum exec_operation operation, struct span payload)
{
    struct value arguments[] = {INT_VALUE(operation), {TYPE_SPAN, .span = &payload}};
    client->pending_call_count++;
    if (session_client_send_call(&client->session, client->function, arguments, COUNT(arguments)) <
        0)
        return -1;
    transport_flush(&client->session.transport);
    return 0;
}

int exec_client_send_list(struct exec_client *client, enum exec_operation operation,
                          const struct strings *list)
{
    static struct buffer payload; /* the previous list has been answered by now */
    buffer_clear(&payload);
    for (size_t i = 0; i < list->count; i++)
        buffer_append(&payload, list->items[i], strlen(list->items[i]) + 1);
    return exec_client_send(client, operation,
                            (struct span){buffer_data(&payload), buffer_size(&payload)});
}

bool exec_client_is_sending(const struct exec_client *client)
{
    return client->session.transport.first_chunk;
}

int exec_client_receive(struct exec_client *client, struct span *reply)
{
    struct session_reply result;
    int status = session_client_receive(&client->session, &result);
    if (status <= 0)
        return status;
    if (result.value.type != TYPE_SPAN || client->pending_call_count == 0)
        return fail("the server sent an unexpected reply of type %d", result.value.type);
    client->pending_call_count--;
    *reply = *result.value.span;
    return 1;
}

int exec_client_poll(struct exec_client *client, int other_fd, int timeout_ms,
                     struct signal_event *signal)
{
    struct transport *transport = &client->session.transport;
    struct pollfd events[] = {
        transport_get_pollfd(transport), {client->signal_fd, POLLIN}, {other_fd, POLLIN}};
    poll(events, COUNT(events), timeout_ms);
    *signal = events[1].revents ? signal_fd_read(client->signal_fd) : (struct signal_event){};
    return events[0].revents ? transport_advance(transport) : 0;
}

int exec_client_check_signal(struct exec_client *client, struct signal_event signal)
{
    if (!signal.number ||
        get_monotonic_seconds() - client->forwarding_time < DUPLICATE_SIGNAL_SECONDS)
        return 0;
    client->fatal_signal = signal.number;
    return fail("interrupted by signal %d", signal.number);
}
