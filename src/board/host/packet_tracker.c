/* Counts packets in both directions, and detects the client's dialect from its first requests. */
#include "board/host/packet_tracker.h"

/* Consumes bytes up to the end of a packet or its prefix. Returns true at the prefix's end. */
static bool consume_bytes(struct packet_stream *stream, const char **data, size_t *size)
{
    uint64_t length = 0, offset = stream->offset;
    if (offset >= sizeof length)
        memcpy(&length, stream->prefix, sizeof length);
    uint64_t end = sizeof length + MIN(length, INT64_MAX);
    uint64_t boundary = offset < sizeof stream->prefix ? MIN(end, sizeof stream->prefix) : end;
    size_t consumed = (size_t)MIN(*size, boundary - offset);
    if (offset < sizeof stream->prefix)
        memcpy(stream->prefix + offset, *data, consumed);
    *data += consumed;
    *size -= consumed;
    stream->offset += consumed;
    memcpy(&length, stream->prefix, sizeof length);
    if (stream->offset >= sizeof length && stream->offset - sizeof length == length) {
        stream->count += length > 0; /* TVM ignores empty packets */
        stream->offset = 0;
    }
    return offset >= sizeof length && offset < sizeof stream->prefix &&
           offset + consumed == boundary;
}

static size_t get_prefix_size(const struct packet_stream *stream)
{
    uint64_t length;
    memcpy(&length, stream->prefix, sizeof length);
    return sizeof length + (size_t)MIN(length, sizeof stream->prefix - sizeof length);
}

enum reply_mode packet_tracker_reply_locally(struct packet_tracker *tracker, const char *data,
                                             size_t size, struct buffer *reply)
{
    uint64_t length = 0;
    memcpy(&length, data, MIN(size, sizeof length));
    if (size < sizeof(struct packet_header) || length != size - sizeof length ||
        tracker->requests.offset > 0 || packet_tracker_awaits_reply(tracker))
        return REPLY_FROM_BOARD;
    return local_reply_create(&tracker->local_replies, tracker->dialect,
                              tracker->requests.count == 0, data, size, reply);
}

void packet_tracker_record_request(struct packet_tracker *tracker, const char *data, size_t size,
                                   bool has_local_reply)
{
    struct packet_stream *requests = &tracker->requests;
    struct packet_header header;
    tracker->discard_count += has_local_reply;
    while (size > 0) {
        if (!consume_bytes(requests, &data, &size) || get_prefix_size(requests) < sizeof header)
            continue;
        memcpy(&header, requests->prefix, sizeof header);
        tracker->last_request_code = header.code;
        local_reply_record_request(&tracker->local_replies, requests->prefix,
                                   get_prefix_size(requests));
        if (tracker->dialect == DIALECT_UNKNOWN)
            tracker->dialect = dialect_detect(header.code, requests->prefix + sizeof header,
                                              get_prefix_size(requests) - sizeof header);
    }
}

size_t packet_tracker_record_reply(struct packet_tracker *tracker, const char *data, size_t size)
{
    struct packet_stream *replies = &tracker->replies;
    size_t total_size = size, skipped_size = 0;
    while (size > 0) {
        uint64_t previous_count = replies->count;
        bool has_prefix = consume_bytes(replies, &data, &size);
        if (tracker->discard_count > 0) {
            skipped_size = total_size - size;
            tracker->discard_count -= replies->count - previous_count;
        } else if (has_prefix && replies->count == tracker->requests.count &&
                   tracker->requests.offset == 0 && replies->offset == 0) {
            local_reply_record_reply(&tracker->local_replies, tracker->dialect,
                                     tracker->last_request_code, replies->prefix,
                                     get_prefix_size(replies));
        }
    }
    return skipped_size;
}

bool packet_tracker_awaits_reply(const struct packet_tracker *tracker)
{
    return tracker->requests.count > tracker->replies.count + tracker->discard_count;
}

bool packet_tracker_can_send_error(const struct packet_tracker *tracker,
                                   bool has_discarded_requests)
{
    return (tracker->replies.offset == 0 || tracker->discard_count > 0) &&
           (tracker->dialect != DIALECT_UNKNOWN ||
            (tracker->requests.offset == 0 && !packet_tracker_awaits_reply(tracker) &&
             !has_discarded_requests));
}
