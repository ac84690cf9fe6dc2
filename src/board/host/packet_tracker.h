/*
 * Tracks packet boundaries in both directions of a relayed session. The host needs them to reply
 * locally, and to send the client an error even when the board is unreachable.
 */
#pragma once

#include "board/host/local_reply.h"

struct packet_stream {
    char prefix[sizeof(struct packet_header) + DIALECT_PREFIX_SIZE];
    uint64_t offset; /* in the current packet, including its length field */
    uint64_t count;  /* of complete packets */
};

/* Zero-initialise it for each session. */
struct packet_tracker {
    struct packet_stream requests, replies;
    uint64_t discard_count; /* of pending replies that the client already has from the host */
    int32_t last_request_code;
    enum dialect dialect;
    struct local_reply_state local_replies;
};

/* Takes bytes from the client. If they are one request with a local reply, appends that reply. */
enum reply_mode packet_tracker_reply_locally(struct packet_tracker *tracker, const char *data,
                                             size_t size, struct buffer *reply);
/* Takes the bytes that go to the board. */
void packet_tracker_record_request(struct packet_tracker *tracker, const char *data, size_t size,
                                   bool has_local_reply);
/* Takes bytes from the board. Returns the size of the prefix that the client must not get. */
size_t packet_tracker_record_reply(struct packet_tracker *tracker, const char *data, size_t size);

/* Whether the board owes the client a reply. */
bool packet_tracker_awaits_reply(const struct packet_tracker *tracker);
/* Whether abort_notice_send() can continue the stream from this position. */
bool packet_tracker_can_send_error(const struct packet_tracker *tracker,
                                   bool has_discarded_requests);
