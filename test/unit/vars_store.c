/* The variable store: updates, ordering and memory accounting. */
#include "vars_changes.h"

static void test_table_under_random_updates_matches_array(void **)
{
    enum { ID_COUNT = 5000, BATCH_SIZE = 300, STEP_COUNT = 60 };
    struct store store = {&(struct budget){MIB(16)}};
    static float expected[ID_COUNT];
    unsigned short rng[3] = {1, 2, 3};
    declare_variable(&store, "t", true, RULE_SGD);
    for (int step = 0; step < STEP_COUNT; step++) {
        int64_t ids[BATCH_SIZE];
        float gradients[BATCH_SIZE][ROW_WIDTH] = {};
        bool is_withdrawn = step % 4 == 0;
        for (size_t i = 0; i < BATCH_SIZE; i++) {
            long index = nrand48(rng) % ID_COUNT;
            ids[i] = (index - ID_COUNT / 2) * 0x100000001;
            gradients[i][0] = (float)(nrand48(rng) % 16);
            expected[index] -= is_withdrawn ? 0 : gradients[i][0];
        }
        store_add_gradient(&store, create_send(&store, "t", 0, ids, BATCH_SIZE, *gradients));
        if (is_withdrawn)
            store_discard_gradients(&store, 0, ANY_SERIAL);
        store_apply_gradients(&store, 1);
    }
    for (int64_t index = 0; index < ID_COUNT; index++)
        assert_true(read_element(&store, "t", (index - ID_COUNT / 2) * 0x100000001) ==
                    expected[index]);
    assert_clear_releases_memory(&store);
}

static void test_gradient_sum_is_in_rank_order(void **)
{
    static const float gradients[][ROW_WIDTH] = {{1e8F}, {1}, {-1e8F}};
    static const int arrival_orders[][3] = {{0, 1, 2}, {0, 2, 1}, {2, 0, 1}};
    for (size_t i = 0; i < COUNT(arrival_orders); i++) {
        struct store store = {&(struct budget){MIB(1)}};
        declare_variable(&store, "w", false, RULE_SGD);
        for (const int *rank = arrival_orders[i]; rank < arrival_orders[i] + 3; rank++)
            store_add_gradient(&store,
                               create_send(&store, "w", *rank, nullptr, 1, gradients[*rank]));
        store_apply_gradients(&store, 3);
        assert_true(read_element(&store, "w", 0) == 0);
        assert_clear_releases_memory(&store);
    }
}

static void test_step_visits_only_variables_with_gradients(void **)
{
    struct store store = {&(struct budget){MIB(1)}};
    for (const char *name = "abc"; *name; name++)
        declare_variable(&store, name, false, RULE_SGD);
    store_add_gradient(&store, create_send(&store, "bc", 0, nullptr, 1, (float[]){2, 2}));
    store_add_gradient(&store, create_send(&store, "c", 1, nullptr, 1, (float[]){4, 4}));
    store_discard_gradients(&store, 0, ANY_SERIAL);
    assert_ptr_equal(store.with_gradients, store_find_variable(&store, "c"));
    assert_null(store.with_gradients->next);
    store_apply_gradients(&store, 2);
    assert_null(store.with_gradients);
    assert_true(read_element(&store, "bc", 0) == 0 && read_element(&store, "c", 0) == -2);
    assert_clear_releases_memory(&store);
}

static void test_update_of_shared_value_copies_it(void **)
{
    struct store store = {&(struct budget){MIB(1)}};
    declare_variable(&store, "w", false, RULE_SGD);
    struct block *reply_payload = block_retain(store_find_variable(&store, "w")->value);
    store_apply_change(&store, create_send(&store, "w", 0, nullptr, 1, (float[]){1, 1}));
    assert_true(*(float *)reply_payload->data == 0 && read_element(&store, "w", 0) == -1);
    block_release(&reply_payload);
    assert_clear_releases_memory(&store);
}

static void test_set_rate_with_highest_order_and_lowest_rank_wins(void **)
{
    struct store store = {&(struct budget){MIB(1)}};
    declare_variable(&store, "w", false, RULE_SGD);
    const struct variable *variable = store_find_variable(&store, "w");
    assert_true(store_apply_change(&store, create_rate_change(&store, "w", 1, 5, 0.5)));
    assert_false(store_apply_change(&store, create_rate_change(&store, "w", 0, 4, 2)));
    assert_false(store_apply_change(&store, create_rate_change(&store, "w", 2, 5, 2)));
    assert_true(variable->rate == 0.5);
    assert_true(store_apply_change(&store, create_rate_change(&store, "w", 0, 5, 0.25)));
    assert_true(store_apply_change(&store, create_rate_change(&store, "w", 3, 0, 8)));
    assert_true(variable->rate == 8);
    assert_clear_releases_memory(&store);
}

static void test_conflicting_declaration_is_rejected(void **)
{
    struct store store = {&(struct budget){MIB(1)}};
    assert_int_equal(declare_variable(&store, "w", false, RULE_SGD), true);
    assert_int_equal(declare_variable(&store, "w", false, RULE_SGD), false);
    assert_fails_with(declare_variable(&store, "w", false, RULE_ADAM) < 0, "float32 [2], rule sgd");
    assert_fails_with(!create_send(&store, "w", 0, (int64_t[]){1}, 1, (float[]){1, 1}), "is dense");
    assert_clear_releases_memory(&store);
}

/* Each limit makes another allocation fail. */
static void test_memory_limit_at_any_size_is_enforced_without_leak(void **)
{
    int64_t ids[100];
    static const float gradients[COUNT(ids)][ROW_WIDTH];
    for (size_t i = 0; i < COUNT(ids); i++)
        ids[i] = (int64_t)i;
    size_t success_count = 0, trial_count = 0;
    for (size_t limit = 0; limit < KIB(12) + 2 * (size_t)getpagesize();
         limit += 40, trial_count++) {
        struct store store = {&(struct budget){limit}};
        struct change *change = nullptr;
        if (declare_variable(&store, "w", false, RULE_ADAM) >= 0 &&
            declare_variable(&store, "t", true, RULE_ADAM) >= 0)
            change = create_send(&store, "t", 0, ids, COUNT(ids), *gradients);
        if (change)
            success_count += (size_t)store_apply_change(&store, change);
        else
            assert_fails_with(true, "--memory-limit");
        assert_true(store.budget->used <= limit);
        assert_clear_releases_memory(&store);
    }
    assert_true(success_count > 0 && success_count < trial_count);
}

RUN_TESTS(TEST(test_table_under_random_updates_matches_array),
          TEST(test_gradient_sum_is_in_rank_order),
          TEST(test_step_visits_only_variables_with_gradients),
          TEST(test_update_of_shared_value_copies_it),
          TEST(test_set_rate_with_highest_order_and_lowest_rank_wins),
          TEST(test_conflicting_declaration_is_rejected),
          TEST(test_memory_limit_at_any_size_is_enforced_without_leak))
