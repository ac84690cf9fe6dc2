/* Creates, runs and ends the event loop. */
#include "base/loop.h"

#include "base/spin.h"

struct ev_loop *event_loop;

static struct loop_state {
    struct spin spin;
    bool finished;
    int status;
} state;

void loop_open(unsigned backend)
{
    state = (struct loop_state){};
    event_loop = check_allocation(ev_loop_new(backend | EVFLAG_NOENV));
}

int loop_run()
{
    while (!state.finished)
        ev_run(event_loop, spin_should_continue(&state.spin) ? EVRUN_NOWAIT : EVRUN_ONCE);
    state.finished = false;
    return state.status;
}

void loop_finish(int status)
{
    if (!state.finished)
        state.status = status;
    state.finished = true;
    ev_break(event_loop, EVBREAK_ONE);
}

void loop_start_spinning()
{
    spin_begin(&state.spin);
}

void io_watch(ev_io *watcher, int events)
{
    if (ev_is_active(watcher) && (watcher->events & (EV_READ | EV_WRITE)) == events)
        return;
    ev_io_stop(event_loop, watcher);
    ev_io_modify(watcher, events);
    if (events)
        ev_io_start(event_loop, watcher);
}

void timer_arm(ev_timer *timer, double seconds)
{
    ev_timer_stop(event_loop, timer);
    ev_now_update(event_loop);
    ev_timer_set(timer, seconds, 0);
    ev_timer_start(event_loop, timer);
}
