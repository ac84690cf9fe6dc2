/* The table of states, and the planner, with no processes. */
#include "unit.h"

#include "supervisor/planner.h"

#include <utlist.h>

static struct plan_request request;
static struct stack stack;

static struct child *add_child(enum role_id role, const char *group, const char *key)
{
    struct child_spec *spec = NEW(struct child_spec);
    *spec = (struct child_spec){format_string("%s.0", group), copy_string(group), role};
    AUTO_RAW_SETTINGS raw = {};
    raw_settings_set(&raw, "key", key);
    settings_load(&spec->settings, &raw);
    struct child *child = child_new(spec);
    DL_APPEND(stack.children, child);
    return child;
}

static void remove_child(struct child *child)
{
    DL_DELETE(stack.children, child);
    child_free(child);
}

static int reset_stack(void **)
{
    while (stack.children)
        remove_child(stack.children);
    request = (struct plan_request){};
    stack = (struct stack){.request = &request};
    return 0;
}

static void advance_child(struct child *child, enum child_event event)
{
    assert_true(child_advance(child, event));
}

static void converge_stack()
{
    planner_converge(&stack, advance_child);
}

static enum start_result evaluate_start()
{
    const struct child *failed_child = nullptr;
    enum start_result result = planner_evaluate_start(&stack, &failed_child);
    assert_int_equal(result == START_FAILED, failed_child != nullptr);
    return result;
}

static void exit_and_restart(struct child *child)
{
    advance_child(child, EVENT_EXIT);
    advance_child(child, EVENT_TIMEOUT);
    converge_stack();
}

static void test_kill_and_timeout_end_every_state(void **)
{
    for (enum child_state state = 0; state < CHILD_STATE_COUNT; state++) {
        struct child child = {.state = state};
        child_advance(&child, EVENT_KILL);
        child_advance(&child, EVENT_TIMEOUT);
        assert_int_equal(child.state, CHILD_ENDED);
        for (enum child_event event = 0; event < CHILD_EVENT_COUNT; event++)
            assert_false(child_accepts(&child, event));
    }
}

static void test_restart_delay_doubles_up_to_limit(void **)
{
    static const double delays[] = {0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30};
    struct child *child = add_child(ROLE_SERVER, "a", "key");
    converge_stack();
    for (size_t i = 0; i < COUNT(delays); i++) {
        exit_and_restart(child);
        assert_float_equal((float)child_get_restart_delay(child), (float)delays[i], 1e-6F);
    }
}

static void test_only_renamed_server_waits_for_predecessor(void **)
{
    struct child *old = add_child(ROLE_SERVER, "old", "key");
    converge_stack();
    old->is_desired = false;
    struct child *renamed = add_child(ROLE_SERVER, "new", "key"),
                 *other = add_child(ROLE_SERVER, "b", "b");
    converge_stack();
    assert_int_equal(old->state, CHILD_RETIRING);
    assert_int_equal(renamed->state, CHILD_DOWN);
    assert_int_equal(other->state, CHILD_STARTING);
    advance_child(old, EVENT_EXIT);
    converge_stack();
    assert_int_equal(renamed->state, CHILD_STARTING);
}

static void test_run_requires_ready_server_with_first_key(void **)
{
    struct child *phone = add_child(ROLE_COMMAND_SERVER, "phone", "phone");
    struct child *cpu = add_child(ROLE_SERVER, "cpu", "cpu");
    converge_stack();
    advance_child(cpu, EVENT_READY);
    assert_int_equal(evaluate_start(), START_PENDING);
    exit_and_restart(phone);
    assert_int_equal(evaluate_start(), START_READY);
    request.command = &(struct strings){};
    assert_int_equal(evaluate_start(), START_PENDING);
    exit_and_restart(phone);
    exit_and_restart(phone);
    assert_int_equal(evaluate_start(), START_FAILED);
    request.command = nullptr;
}

static void test_unreachable_tracker_fails_start_only_with_timeout(void **)
{
    struct child *server = add_child(ROLE_SERVER, "a", "key");
    converge_stack();
    server->process.awaits_peer = stack.is_start_overdue = true;
    assert_int_equal(evaluate_start(), START_LISTENING);
    stack.fails_on_start_timeout = true;
    assert_int_equal(evaluate_start(), START_FAILED);
}

static bool has_running_child(enum role_id role)
{
    const struct child *child;
    DL_FOREACH (stack.children, child)
        if (child->spec->role == role && child_is_running(child))
            return true;
    return false;
}

/* The invariants of each event, stated independently of the planner's code. */
static void check_and_advance(struct child *child, enum child_event step)
{
    enum role_id role = child->spec->role;
    if (step == EVENT_START) {
        assert_true(child->is_desired && !stack.should_stop);
        assert_false(is_server_role(role) && stack.has_orphans);
        const struct child *other;
        DL_FOREACH (stack.children, other)
            if (child_is_running(other) && is_server_role(role) &&
                is_server_role(other->spec->role))
                assert_string_not_equal(other->spec->settings.key, child->spec->settings.key);
    } else if (step != EVENT_RETIRE && child_is_running(child)) {
        assert_true(stack.should_stop || (!child->is_desired && !is_server_role(role)));
        assert_false(stack.should_stop && role != ROLE_COMMAND && has_running_child(ROLE_COMMAND));
        assert_false(role == ROLE_TRACKER && has_running_child(ROLE_COMMAND_SERVER));
    }
    advance_child(child, step);
}

static void assert_no_event(struct child *, enum child_event step)
{
    assert_int_equal(step, EVENT_NONE);
}

static void converge_with_checks()
{
    planner_converge(&stack, check_and_advance);
    planner_converge(&stack, assert_no_event); /* one pass is enough */
    struct child *child, *next;
    DL_FOREACH_SAFE (stack.children, child, next)
        if (child->state == CHILD_ENDED)
            remove_child(child);
}

/* A reload that adds, changes, renames or removes the server of one device. */
static void apply_random_reload(unsigned *seed)
{
    AUTO_FREE char *key = format_string("%d", rand_r(seed) % 3);
    AUTO_FREE char *section = format_string("%s-%d", key, rand_r(seed) % 2);
    struct child *child;
    DL_FOREACH (stack.children, child)
        child->is_desired &= !string_equal(child->spec->settings.key, key);
    if (rand_r(seed) % 4)
        add_child(rand_r(seed) % 2 ? ROLE_SERVER : ROLE_COMMAND_SERVER, section, key);
}

static void apply_random_event(unsigned *seed)
{
    static const enum child_event events[] = {EVENT_READY, EVENT_EXIT, EVENT_TIMEOUT};
    int count;
    struct child *child;
    DL_COUNT(stack.children, child, count);
    child = stack.children;
    for (int skipped = count ? rand_r(seed) % count : 0; skipped > 0; skipped--)
        child = child->next;
    if (child)
        child_advance(child, events[(size_t)rand_r(seed) % COUNT(events)]);
}

/* Time passes, children that start succeed, and those that are told to stop exit. */
static void run_without_failures()
{
    stack.has_orphans = false;
    for (int round = 0; round < 6; round++) {
        struct child *child;
        DL_FOREACH (stack.children, child) {
            child_advance(child, EVENT_READY);
            child_advance(child, child->state >= CHILD_RETIRING ? EVENT_EXIT : EVENT_TIMEOUT);
        }
        converge_with_checks();
    }
}

static void test_random_events_are_safe_and_converge(void **)
{
    for (unsigned run = 0; run < 2000; run++) {
        unsigned seed = run;
        reset_stack(nullptr);
        stack.is_ready = true;
        add_child(ROLE_TRACKER, "tracker", "none");
        add_child(ROLE_COMMAND, "command", "none");
        for (int step = 0; step < 100; step++) {
            int choice = rand_r(&seed) % 200;
            if (choice < 40)
                apply_random_reload(&seed);
            else if (choice < 50)
                stack.has_orphans = !stack.has_orphans;
            else if (choice == 50 && stack.should_stop)
                stack.should_skip_grace = true;
            else if (choice == 50)
                stack.should_stop = true;
            else
                apply_random_event(&seed);
            converge_with_checks();
        }
        run_without_failures();
        const struct child *child;
        DL_FOREACH (stack.children, child)
            assert_true(!stack.should_stop && child->is_desired && child->state == CHILD_READY);
    }
}

static void test_status_survives_encoding_and_decoding(void **)
{
    json_auto_t *document =
        json_loads("{\"pid\": 7, \"children\": [{\"name\": \"a.0\", \"role\": \"server\", "
                   "\"state\": \"failed\","
                   " \"steerable\": false}], \"devices\": [{\"key\": \"k\", \"name\": \"a.0\", "
                   "\"address\": \"\","
                   " \"state\": \"rested\", \"held_seconds\": 1.5, \"holder\": null}]}",
                   0, nullptr);
    AUTO_STACK_STATUS first = {}, second = {};
    assert_int_equal(stack_status_decode(document, &first), 0);
    json_auto_t *encoded = stack_status_encode(&first);
    assert_int_equal(stack_status_decode(encoded, &second), 0);
    assert_int_equal(second.pid, 7);
    assert_true(second.children[0].state == STATUS_FAILED && second.children[0].is_uncontrollable);
    assert_true(second.children[0].pid == -1 && second.children[0].shard.step == -1);
    assert_true(second.devices[0].state == DEVICE_RESTED && !second.devices[0].holder);
    assert_float_equal((float)second.devices[0].held_seconds, 1.5F, 0);
}

static void test_report_with_wrong_member_type_is_refused(void **)
{
    json_auto_t *document = json_pack("{ss}", "step", "12");
    struct child_report report;
    assert_fails_with(child_report_decode(document, &report) < 0, "member 'step'");
}

#define CLEAN_TEST(test) cmocka_unit_test_setup_teardown(test, reset_stack, reset_stack)
RUN_TESTS(TEST(test_status_survives_encoding_and_decoding),
          TEST(test_report_with_wrong_member_type_is_refused),
          TEST(test_kill_and_timeout_end_every_state),
          CLEAN_TEST(test_restart_delay_doubles_up_to_limit),
          CLEAN_TEST(test_only_renamed_server_waits_for_predecessor),
          CLEAN_TEST(test_run_requires_ready_server_with_first_key),
          CLEAN_TEST(test_unreachable_tracker_fails_start_only_with_timeout),
          CLEAN_TEST(test_random_events_are_safe_and_converge))
