/*
 * A client's tracker requests, and their replies as C types. Decoded strings are borrowed from the
 * reply, and decoded arrays are to be freed.
 */
#pragma once

#include "net/address.h"
#include "protocol/tvm/device_state.h"

#include <jansson.h>

json_t *encode_lease_request(const char *key, int priority);
/* Leases one particular device. Only rpcstack's tracker lists device numbers. */
json_t *encode_targeted_lease_request(json_int_t device_number);

struct lease_grant {
    struct endpoint server;
    const char *match_key;
};

int decode_lease_grant(json_t *reply, struct lease_grant *grant);

struct key_status {
    const char *key;
    int device_count; /* in service. Servers behind TVM's proxy are counted only while free */
    int free_count, pending_count;
    int unavailable_count;   /* drained, rested or lost */
    const char *wait_reason; /* or nullptr */
};

json_t *encode_key_status_request(const char *key);
/* Returns false if the tracker lacks this extension. The summary then gives the counts. */
bool decode_key_status(json_t *reply, struct key_status *status);

json_t *encode_summary_request();
int decode_summary(json_t *reply, struct key_status **keys, size_t *key_count);

struct device_record {
    json_int_t number;
    const char *key, *name, *address;
    enum device_state state;
    const char *last_error, *lost_at; /* or nullptr */
};

json_t *encode_device_list_request();
/* The list is empty if the tracker lacks this extension. */
int decode_device_list(json_t *reply, struct device_record **devices, size_t *device_count);
