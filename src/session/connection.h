/* The worker's blocking connection to its client, one packet at a time. */
#pragma once

#include "base/spin.h"
#include "os/mailbox.h"
#include "protocol/tvm/decode.h"
#include "protocol/tvm/encode.h"
#include "session/shared_state.h"

/* All zero until connection_open(). */
struct connection {
    struct packet_reader reader; /* of the current packet; large reads bypass `input` */
    bool is_broken;              /* the stream has ended or failed, or a reply was truncated */

    int fd, shared_file;
    struct shared_state *shared;
    bool owns_socket;           /* shared->reader is READ_BY_WORKER */
    uint32_t read_ahead_offset; /* bytes consumed of shared->read_ahead */
    struct spin spin;
    struct mailbox_pair *mailboxes; /* or nullptr; each reply opens the one for requests */
    bool was_mailbox_used;          /* by the latest request */
    size_t input_start, input_end;
    char input[KIB(16)];
};

void connection_open(struct connection *connection, int fd, struct shared_state *shared,
                     int shared_file);

/* Waits for the next packet. Returns 1, 0 at the end of the stream, or -1. */
int connection_next_packet(struct connection *connection, int32_t *code);
/* The next bytes of the body, at most DIALECT_PREFIX_SIZE, without consuming them. */
int connection_peek(struct connection *connection, struct span *bytes);
int connection_read_to_file(struct connection *connection, int file, uint64_t size);
int connection_skip_packet(struct connection *connection);
/* Whether input has been received but not parsed. If not, the caller may poll the socket. */
bool connection_has_input(struct connection *connection);
/* Waits for input on `other_fd` or, with `polls_client`, from the client. True for `other_fd`. */
bool connection_poll(struct connection *connection, int other_fd, bool polls_client);

/* The server does not write to the client between these. Both exit if the session has expired. */
void connection_begin_reply(struct connection *connection);
void connection_end_reply(struct connection *connection);
/* Sends both parts, in one system call where possible. */
int connection_write(struct connection *connection, struct span head, struct span tail);
/* Seals and sends a complete reply. Unless `tail_file` is -1, the tail is read from that file. */
int connection_send_reply(struct connection *connection, struct packet *packet, int tail_file);
