/* Sizes a send window from an exponentially decaying sum of the credited bytes. */
#include "board/link/window.h"

constexpr size_t WINDOW_MIN = KIB(8);
constexpr size_t WINDOW_INITIAL = KIB(32);
constexpr double QUEUE_SECONDS = 0.1;

struct window window_create()
{
    return (struct window){.size = WINDOW_INITIAL};
}

size_t window_get_capacity(const struct window *window)
{
    return window->size - MIN(window->in_flight, window->size);
}

size_t window_get_credit_threshold(const struct window *window)
{
    size_t threshold = WINDOW_MIN / 4;
    while (8 * threshold <= window->size)
        threshold *= 2;
    return threshold;
}

static bool is_credit_due(const struct window *window)
{
    return window->in_flight >= window_get_credit_threshold(window);
}

void window_record_send(struct window *window, size_t size, double time)
{
    if (!is_credit_due(window))
        window->due_time = time;
    window->in_flight += size;
}

/*
 * Only the time during which a credit is due counts, so an idle link keeps its window. Only a
 * window that is in use grows, so many small requests do not inflate it on a slow link.
 */
void window_record_credit(struct window *window, size_t size, double time,
                          double round_trip_seconds)
{
    size = MIN(size, window->in_flight);
    if (is_credit_due(window)) {
        double horizon = round_trip_seconds + QUEUE_SECONDS, elapsed = time - window->due_time;
        double recent_bytes = (double)(window->size - WINDOW_MIN) * horizon / (horizon + elapsed);
        size_t limit = 2 * window->in_flight >= window->size ? WINDOW_MAX : window->size;
        window->size = MIN(WINDOW_MIN + (size_t)recent_bytes + size, limit);
    }
    window->in_flight -= size;
    window->due_time = time;
}
