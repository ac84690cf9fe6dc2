/* The tracker protocol's messages as C types. Decoded strings are borrowed from the JSON value. */
#pragma once

#include "base/util.h"
#include "protocol/tvm/server_report.h"

enum { TRACKER_MAGIC = 0x2f271, TRACKER_SUCCESS = 0, TRACKER_FAILURE = -1 };
constexpr size_t TRACKER_REPLY_SIZE_MAX = MIB(256); /* the summary of a tracker at its limits */

enum tracker_code {
    TRACKER_PING = 1,
    TRACKER_STOP,
    TRACKER_PUT,
    TRACKER_REQUEST,
    TRACKER_UPDATE_INFO,
    TRACKER_SUMMARY,
    TRACKER_PENDING_KEYS,
};

/* The member of UPDATE_INFO that holds a server_report. Upstream trackers ignore it. */
#define DEVICE_REPORT "rpcstack"

/*
 * rpcstack's tracker takes [PING, {QUERY: argument}], which an upstream tracker answers like any
 * PING.
 *
 * QUERY_DEVICES returns the devices, with their numbers and states.
 * QUERY_KEY_STATUS takes a key, and returns {"devices", "unavailable", "free", "pending",
 * "reason"}: how many of its devices can serve, how many are drained, rested or lost, its queue's
 * counts, and why its requests wait, or null. QUERY_LEASE_DEVICE takes a device's number, and is
 * answered like a REQUEST, with that device. QUERY_WATCH takes a watch_request, and returns a
 * watch_reply.
 */
#define QUERY_DEVICES "devices"
#define QUERY_KEY_STATUS "key_status"
#define QUERY_LEASE_DEVICE "visit"
#define QUERY_WATCH "watch"

/* Controls a command server. Only peers on the tracker's host or the server's may send it. */
struct watch_request {
    json_t *record; /* identifies the server; as SUMMARY lists it */
    pid_t supervisor_pid;
    bool withhold; /* its offers, until the next request, or shortly after this connection ends */
    bool is_leaving, kick;
    double max_session_seconds; /* 0 for no limit */
};

struct watch_reply {
    bool is_refused;          /* by an upstream tracker, or because of the sender's host */
    json_int_t device_number; /* 0 if no server has that record */
    bool is_held;
    double held_seconds;
    bool must_end_session;
};

struct tracker_query {
    enum { PING_PLAIN, PING_DEVICES, PING_KEY_STATUS, PING_LEASE_DEVICE, PING_WATCH } kind;
    union {
        const char *key;
        json_int_t device_number;
        struct watch_request watch;
    };
};

struct put_message {
    const char *key, *match_key;
    const char *host; /* nullptr for the connection's source address */
    int port;
};

struct request_message {
    const char *key;
    const char *user; /* or nullptr */
    double priority;
};

struct update_message {
    json_t *members;        /* arbitrary; SUMMARY returns them */
    json_t *report_members; /* the DEVICE_REPORT object, or nullptr */
    struct server_report report;
};

/* Any message to a tracker. `code` selects the member. */
struct tracker_message {
    enum tracker_code code;
    union {
        struct tracker_query query;
        struct put_message put;
        struct request_message request;
        struct update_message update;
    };
};

/* Parses the magic number that each side sends first. Returns as a stream's on_data does. */
ssize_t tracker_parse_magic(const char *data, size_t size);
/* Returns as a stream's on_data does, and sets *message if it returns a size. */
ssize_t tracker_parse_message(const char *data, size_t size, size_t size_max, json_t **message);
int tracker_message_decode(const json_t *value, struct tracker_message *message);

/* The standard members of a server's record: the merge of its UPDATE_INFO messages. */
struct server_record {
    const char *key;  /* such as "server:KEY", or nullptr */
    const char *host; /* or nullptr */
    int port;         /* or 0 */
    bool is_port_string;
};

struct server_record server_record_decode(const json_t *members);

/* What a reply to SUMMARY says about one key. */
struct key_summary {
    json_t *records; /* a new array, of the servers with that key */
    json_int_t free_count;
};

int key_summary_decode(json_t *reply, const char *key, struct key_summary *summary);

/* Returns the whole PING message. */
json_t *watch_request_encode(const struct watch_request *request);
json_t *watch_reply_encode(const struct watch_reply *reply);
struct watch_reply watch_reply_decode(json_t *value);
