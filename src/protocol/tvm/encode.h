/* Encodes a request or a reply, in either dialect. Running out of memory is an ordinary error. */
#pragma once

#include "protocol/tvm/dialect.h"

/* A final string or bytes value is not copied: it becomes the tail, which is sent after the head.
 */
struct packet {
    struct buffer head;
    struct span tail;
    bool is_out_of_memory; /* an append has failed, and so will packet_seal() */
};

#define AUTO_PACKET __attribute__((cleanup(packet_clear))) struct packet

void packet_begin(struct packet *packet, enum packet_code code);
void packet_add_bytes(struct packet *packet, const void *data, size_t size);
void packet_add_string(struct packet *packet, const char *text);
void packet_add_tensor(struct packet *packet, const struct remote_tensor *tensor);
/*
 * A TYPE_DESCRIPTOR must have `remote_tensor`, a TYPE_STRING or TYPE_BYTES `span`, and a function,
 * module or TYPE_OBJECT its handle in `integer`. Fails for other object types.
 */
int packet_add_sequence(struct packet *packet, enum dialect dialect, const struct value *values,
                        int count);
/* Writes the length field, after which the head and the tail can be sent. */
int packet_seal(struct packet *packet);
/* Seals the packet and writes it to a blocking descriptor. Sets errno on failure. */
int packet_send(struct packet *packet, int fd);
void packet_clear(struct packet *packet);
