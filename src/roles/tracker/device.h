/* The tracker's record of one device. It outlives the server's connection, as a lost device. */
#pragma once

#include "protocol/tvm/server_report.h"
#include "roles/tracker/health.h"
#include "roles/tracker/peer.h"

#include <time.h>

enum { RECENT_SESSION_COUNT = 32 };

/* The devices of one key. */
struct pool {
    struct device *devices;
    size_t drained_count;
    struct health_group health;
    UT_hash_handle hh;
    char key[];
};

struct recent_session {
    enum session_outcome outcome;
    float seconds;
    double end_time;
};

struct grant {
    bool is_open;
    bool is_targeted; /* a check by `doctor`, which does not count towards health */
    union address holder;
    char *user;
    unsigned poll_count; /* an upstream server polls only until its client has connected */
};

struct device_link {
    struct device *prev, *next;
};

struct device {
    struct pool *pool;
    struct peer *peer; /* nullptr while the server is not connected */
    json_int_t number;
    char *name;                                /* reported_name, made unique within the key */
    char *reported_name, *host, *address, *id; /* see struct identity */
    bool is_proxied;
    json_t *report_members;      /* of the last report, or nullptr for an upstream server */
    struct server_report report; /* borrows from report_members */

    bool is_drained;                /* by a command to this stack; see registry_set_drained() */
    bool is_stack_local;            /* its server is in this stack, and has no board */
    const struct peer *withheld_by; /* the watcher of a command server, or nullptr */
    double watcher_deadline;        /* or 0; see device_wait_for_watcher() */
    bool is_leaving;                /* on purpose, so it is not listed as lost */
    bool is_paused;                 /* by the health policy */
    ev_timer pause_timer;
    struct peer *waiters; /* for a targeted lease */

    double transition_time; /* of the last offer or grant */
    struct grant grant;
    json_int_t grant_count;
    json_int_t reported_session_count;      /* -1 before a connection's first report */
    struct recent_session *recent_sessions; /* a ring buffer, allocated at the first session */
    size_t session_count;
    unsigned unused_streak; /* consecutive grants whose client never connected */
    struct device_failures failures;
    struct health health;

    double lost_time; /* or 0 */
    time_t lost_wall_time;
    bool is_loss_logged;
    bool is_recovering;
    double next_recovery_time; /* or 0 */
    unsigned recovery_streak;
    json_int_t recovery_count;

    /* The registry's indexes. */
    struct device_link pool_link, name_link, eviction_link;
    struct name_group *name_group;
    char *id_key;
    UT_hash_handle hh, id_handle;
};

/* `pool` may be nullptr. */
#define FOR_EACH_POOL_DEVICE(pool, each)                                                           \
    for (struct device * (each) = (pool) ? (pool)->devices : nullptr; (each);                      \
         (each) = (each)->pool_link.next)

void device_set_lost(struct device *device, bool is_lost);

/*
 * For a withheld device whose watcher is not connected. A restarted server may register before its
 * watcher does, so the device stays withheld until it has been connected for a grace period.
 */
void device_wait_for_watcher(struct device *device);

static inline bool device_is_lost(const struct device *device)
{
    return device->lost_time > 0;
}

bool device_is_held(const struct device *device);
/* On this tracker, or by the stack that started its server. */
bool device_is_drained(const struct device *device);
enum device_state device_get_state(const struct device *device);
/* How long its holder has left it unused, or -1 if the server does not report that. */
double device_get_idle_seconds(const struct device *device);
