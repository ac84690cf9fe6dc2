/*
 * The send window of one channel of the link. Control messages wait behind the data that is in
 * flight, so the window follows the delivery rate: it holds one round trip and 0.1 s of data.
 */
#pragma once

#include "base/util.h"

constexpr size_t WINDOW_MAX = MIB(4);

struct window {
    size_t size;
    size_t in_flight; /* bytes sent and not yet credited */
    double due_time;  /* since when the receiver has owed a credit */
};

struct window window_create();
/* How many more bytes may be sent. */
size_t window_get_capacity(const struct window *window);
/* The receiver must send a credit once it has consumed this many bytes. A power of two. */
size_t window_get_credit_threshold(const struct window *window);

void window_record_send(struct window *window, size_t size, double time);
/* `round_trip_seconds` is that of the link when nothing is queued. */
void window_record_credit(struct window *window, size_t size, double time,
                          double round_trip_seconds);
