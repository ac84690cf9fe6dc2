/* The send window, against a simulated link with a fixed rate, a round trip and a FIFO queue. */
#include "unit.h"

#include "board/link/window.h"

enum { STEPS_PER_SECOND = 1000, ROUND_TRIP_STEPS_MAX = 1024 };

struct simulation {
    struct window window;
    double bytes_per_second;
    size_t round_trip_steps, step;
    size_t queued_size, uncredited_size, delivered_size;
    size_t credits[ROUND_TRIP_STEPS_MAX]; /* in transit, by their arrival step */
    double max_queue_seconds;
};

/* The sender offers `offered_size` bytes in each step. */
static void run_simulation(struct simulation *link, double seconds, size_t offered_size)
{
    link->delivered_size = 0;
    link->max_queue_seconds = 0;
    for (size_t end = link->step + (size_t)(seconds * STEPS_PER_SECOND); link->step < end;
         link->step++) {
        double time = (double)link->step / STEPS_PER_SECOND;
        size_t *credit = &link->credits[link->step % link->round_trip_steps];
        if (*credit > 0)
            window_record_credit(&link->window, *credit, time,
                                 (double)link->round_trip_steps / STEPS_PER_SECOND);
        size_t sent_size = MIN(offered_size, window_get_capacity(&link->window));
        window_record_send(&link->window, sent_size, time);
        link->queued_size += sent_size;
        link->max_queue_seconds =
            MAX(link->max_queue_seconds, (double)link->queued_size / link->bytes_per_second);
        size_t size = MIN(link->queued_size, (size_t)(link->bytes_per_second / STEPS_PER_SECOND));
        link->queued_size -= size;
        link->delivered_size += size;
        link->uncredited_size += size;
        bool is_due = link->uncredited_size >= window_get_credit_threshold(&link->window);
        *credit = is_due ? link->uncredited_size : 0;
        link->uncredited_size -= *credit;
    }
}

static void test_window_bulk_transfer_fills_link_with_short_queue(void **)
{
    static const double rates[] = {1e5, 1e6, 1e7};
    static const size_t round_trips[] = {1, 20, 100, 300};
    for (size_t i = 0; i < COUNT(rates); i++)
        for (size_t j = 0; j < COUNT(round_trips); j++) {
            struct simulation link = {window_create(), rates[i], round_trips[j]};
            run_simulation(&link, 5, SIZE_MAX);
            assert_true(link.max_queue_seconds < 0.4);
            run_simulation(&link, 5, SIZE_MAX);
            assert_true(link.max_queue_seconds < 0.3);
            assert_true((double)link.delivered_size > 0.9 * 5 * rates[i]);
        }
}

static void test_window_fast_link_reaches_maximum_and_keeps_it_while_idle(void **)
{
    struct simulation link = {window_create(), 1e10, 1};
    run_simulation(&link, 0.012, SIZE_MAX);
    assert_int_equal(link.window.size, WINDOW_MAX);
    run_simulation(&link, 60, 0);
    assert_int_equal(link.window.size, WINDOW_MAX);
}

static void test_window_small_requests_do_not_inflate_it(void **)
{
    struct simulation link = {window_create(), 1e5, 1};
    run_simulation(&link, 100, 50);
    run_simulation(&link, 5, SIZE_MAX);
    assert_true(link.max_queue_seconds < 0.4);
}

static void test_window_shrinks_when_link_slows_down(void **)
{
    struct simulation link = {window_create(), 1e7, 1};
    run_simulation(&link, 2, SIZE_MAX);
    link.bytes_per_second = 1e5;
    run_simulation(&link, 15, SIZE_MAX);
    run_simulation(&link, 5, SIZE_MAX);
    assert_true(link.max_queue_seconds < 0.3);
    assert_true(link.delivered_size > 450'000);
}

RUN_TESTS(TEST(test_window_bulk_transfer_fills_link_with_short_queue),
          TEST(test_window_fast_link_reaches_maximum_and_keeps_it_while_idle),
          TEST(test_window_small_requests_do_not_inflate_it),
          TEST(test_window_shrinks_when_link_slows_down))
