/* Queue length and waiting time for each of the last HISTORY_SECONDS seconds. */
#pragma once

#include <jansson.h>

enum { HISTORY_SECONDS = 300 };

/* All zero is an empty history. */
struct history {
    struct history_sample {
        long long second; /* on the monotonic clock */
        size_t pending_count, grant_count;
        double wait_seconds;
    } samples[HISTORY_SECONDS];
    size_t total_grant_count;
    double total_wait_seconds;
};

void history_record_grant(struct history *history, double wait_seconds);
/* Call it every second. */
void history_record_pending(struct history *history, size_t pending_count);
/* The `history` member of STATUS in rpcstack(1). */
json_t *history_encode(const struct history *history);
