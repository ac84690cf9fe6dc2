/* A list of offers and a heap of requests for each key. */
#include "roles/tracker/queue.h"

#include "base/error.h"

#include <utlist.h>

void queue_delete(struct queue *queue)
{
    HASH_DEL(queue->table->queues, queue);
    free(queue->requests);
    free(queue);
}

static int evict_empty_queue(struct queue_table *table)
{
    for (struct queue *queue = table->queues; queue; queue = queue->hh.next)
        if (queue_is_empty(queue)) {
            queue_delete(queue);
            return 0;
        }
    return fail("the limit of %d keys in use is reached", QUEUE_COUNT_MAX);
}

struct queue *queue_find(const struct queue_table *table, const char *key)
{
    struct queue *queue;
    HASH_FIND_STR(table->queues, key, queue);
    return queue;
}

struct queue *queue_find_or_create(struct queue_table *table, const char *key)
{
    struct queue *queue = queue_find(table, key);
    if (queue)
        return queue;
    if (HASH_COUNT(table->queues) == QUEUE_COUNT_MAX && evict_empty_queue(table) < 0)
        return nullptr;
    queue = check_allocation(calloc(1, sizeof *queue + strlen(key) + 1));
    queue->table = table;
    memcpy(queue->key, key, strlen(key) + 1);
    HASH_ADD_STR(table->queues, key, queue);
    return queue;
}

void queue_add_offer(struct queue *queue, struct offer *offer)
{
    offer->queue = queue;
    DL_APPEND(queue->offers, offer);
    queue->free_count++;
}

void queue_remove_offer(struct offer *offer)
{
    if (offer_is_withheld(offer)) {
        offer->queue->withheld_count--;
        return;
    }
    DL_DELETE(offer->queue->offers, offer);
    offer->prev = nullptr;
    offer->queue->free_count--;
}

void queue_withhold_offer(struct offer *offer)
{
    queue_remove_offer(offer);
    offer->queue->withheld_count++;
}

void queue_restore_offer(struct offer *offer)
{
    queue_remove_offer(offer);
    queue_add_offer(offer->queue, offer);
}

bool request_precedes(const struct request *a, const struct request *b)
{
    return a->priority != b->priority ? a->priority > b->priority
                                      : a->sequence_number < b->sequence_number;
}

/* Stores the request at the vacant `index`, and sifts it up or down to restore the heap order. */
static void sift_request(struct queue *queue, struct request *request, size_t index)
{
    struct request **heap = queue->requests;
    for (;;) {
        size_t next = 2 * index + 1;
        if (next + 1 < queue->pending_count && request_precedes(heap[next + 1], heap[next]))
            next++;
        if (index > 0 && request_precedes(request, heap[(index - 1) / 2]))
            next = (index - 1) / 2;
        else if (next >= queue->pending_count || !request_precedes(heap[next], request))
            break;
        heap[index] = heap[next];
        heap[index]->heap_index = index;
        index = next;
    }
    heap[index] = request;
    request->heap_index = index;
}

void queue_add_request(struct queue *queue, struct request *request, double priority)
{
    *request = (struct request){queue, priority, queue->table->next_sequence_number++};
    if (queue->pending_count == queue->heap_capacity) {
        queue->heap_capacity = 2 * queue->heap_capacity + 4;
        queue->requests = check_allocation(
            reallocarray(queue->requests, queue->heap_capacity, sizeof(struct request *)));
    }
    queue->table->pending_count++;
    sift_request(queue, request, queue->pending_count++);
}

void queue_remove_request(struct request *request)
{
    struct queue *queue = request->queue;
    struct request *last = queue->requests[--queue->pending_count];
    queue->table->pending_count--;
    if (last != request)
        sift_request(queue, last, request->heap_index);
}

size_t queue_list_requests(const struct queue *queue, const struct request **requests,
                           size_t capacity)
{
    size_t count = MIN(capacity, queue->pending_count), frontier[count + 2], frontier_size = 1;
    frontier[0] = 0;
    for (size_t listed = 0; listed < count && frontier_size > 0; listed++) {
        size_t best = 0;
        for (size_t i = 1; i < frontier_size; i++)
            if (request_precedes(queue->requests[frontier[i]], queue->requests[frontier[best]]))
                best = i;
        size_t index = frontier[best];
        requests[listed] = queue->requests[index];
        frontier[best] = frontier[--frontier_size];
        size_t children_end = MIN(2 * index + 3, queue->pending_count);
        for (size_t child = 2 * index + 1; child < children_end; child++)
            frontier[frontier_size++] = child;
    }
    return count;
}
