/* For each key: the offers in order of arrival, and the requests by priority, then arrival. */
#pragma once

#include "base/util.h"

#include <uthash.h>

enum { QUEUE_COUNT_MAX = 65536 };

/* peer.h embeds these two in its own records. */
struct offer {
    struct queue *queue;
    struct offer *prev, *next; /* prev is nullptr while the offer is withheld */
};

struct request {
    struct queue *queue;
    double priority;
    uint64_t sequence_number;
    size_t heap_index;
};

struct queue {
    struct queue_table *table;
    struct offer *offers;
    struct request **requests; /* a binary heap */
    size_t free_count, withheld_count, pending_count, heap_capacity;
    UT_hash_handle hh;
    char key[];
};

/* All zero is an empty table. */
struct queue_table {
    /* Oldest first. Clients expect a queue to stay listed while its devices are busy. */
    struct queue *queues;
    size_t pending_count;
    uint64_t next_sequence_number;
};

struct queue *queue_find(const struct queue_table *table, const char *key);
/* At QUEUE_COUNT_MAX, evicts an empty queue, or fails if there is none. */
struct queue *queue_find_or_create(struct queue_table *table, const char *key);
/* Only for a queue that has no offers and no requests. */
void queue_delete(struct queue *queue);

void queue_add_offer(struct queue *queue, struct offer *offer);
void queue_remove_offer(struct offer *offer);
/* A withheld offer is not granted. A restored one goes to the end of its queue. */
void queue_withhold_offer(struct offer *offer);
void queue_restore_offer(struct offer *offer);

static inline bool offer_is_withheld(const struct offer *offer)
{
    return !offer->prev;
}

void queue_add_request(struct queue *queue, struct request *request, double priority);
void queue_remove_request(struct request *request);

static inline bool queue_is_empty(const struct queue *queue)
{
    return queue->free_count + queue->withheld_count + queue->pending_count == 0;
}

/* Lists the first `capacity` requests in order, without visiting the rest. Returns their count. */
size_t queue_list_requests(const struct queue *queue, const struct request **requests,
                           size_t capacity);

bool request_precedes(const struct request *a, const struct request *b);
