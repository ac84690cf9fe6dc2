/* The tracker's queues. */
#include "unit.h"

#include "roles/tracker/queue.h"

static struct queue_table table;

static void test_heap_top_precedes_all_requests_after_random_operations(void **)
{
    static struct request requests[300];
    static bool is_queued[COUNT(requests)];
    struct queue *queue = queue_find_or_create(&table, "key");
    unsigned seed = 1;
    for (int step = 0; step < 50000; step++) {
        size_t index = (size_t)rand_r(&seed) % COUNT(requests);
        if (is_queued[index])
            queue_remove_request(&requests[index]);
        else
            queue_add_request(queue, &requests[index], rand_r(&seed) % 7);
        is_queued[index] = !is_queued[index];
        size_t count = 0;
        for (size_t i = 0; i < COUNT(requests); i++) {
            count += is_queued[i];
            assert_false(is_queued[i] && request_precedes(&requests[i], queue->requests[0]));
        }
        assert_int_equal(queue->pending_count, count);
    }
}

static void test_list_requests_returns_grant_order(void **)
{
    static struct request requests[500];
    struct queue *queue = queue_find_or_create(&table, "listing");
    unsigned seed = 2;
    for (size_t i = 0; i < COUNT(requests); i++)
        queue_add_request(queue, &requests[i], rand_r(&seed) % 7);
    const struct request *listed[100];
    assert_int_equal(queue_list_requests(queue, listed, COUNT(listed)), COUNT(listed));
    for (size_t i = 0; i < COUNT(listed); i++) {
        assert_ptr_equal(listed[i], queue->requests[0]);
        queue_remove_request(queue->requests[0]);
    }
}

static void test_table_at_limit_evicts_only_empty_queues(void **)
{
    struct offer withheld = {};
    struct queue *retained = queue_find_or_create(&table, "withheld");
    queue_add_offer(retained, &withheld);
    queue_withhold_offer(&withheld);
    for (int i = 0; i < QUEUE_COUNT_MAX + 10; i++) {
        AUTO_FREE char *key = format_string("%d", i);
        assert_non_null(queue_find_or_create(&table, key));
    }
    assert_int_equal(HASH_COUNT(table.queues), QUEUE_COUNT_MAX);
    assert_ptr_equal(queue_find_or_create(&table, "withheld"), retained);
    queue_restore_offer(&withheld);
    assert_int_equal(retained->free_count, 1);
    queue_remove_offer(&withheld);
}

RUN_TESTS(TEST(test_heap_top_precedes_all_requests_after_random_operations),
          TEST(test_list_requests_returns_grant_order),
          TEST(test_table_at_limit_evicts_only_empty_queues))
