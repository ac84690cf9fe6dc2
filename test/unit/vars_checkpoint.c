/* Writing checkpoints, and reading them back with replay, resharding and corruption. */
#include "vars_changes.h"

#include "os/workdir.h"
#include "vars/checkpoint/reader.h"
#include "vars/checkpoint/restore.h"
#include "vars/checkpoint/writer.h"

#include <fcntl.h>

struct fixture {
    struct workdir directory;
    struct budget budget, restored_budget;
    struct store store, restored;
    struct relocation *relocations;
    struct catalog catalog;
    int fd; /* of the file that was written */
};

/* The store has a dense "w" of -1, and a table "t" whose rows 0 to 3 are -1 to -4. */
static int create_fixture(void **context)
{
    struct fixture *fixture = *context = NEW(struct fixture);
    *fixture = (struct fixture){.budget = {MIB(1)},
                                .restored_budget = {MIB(1)},
                                .store = {&fixture->budget},
                                .restored = {&fixture->restored_budget},
                                .fd = -1};
    struct store *store = &fixture->store;
    declare_variable(store, "w", false, RULE_SGD);
    declare_variable(store, "t", true, RULE_SGD);
    store_apply_change(store, create_send(store, "w", 0, nullptr, 1, (float[]){1, 1}));
    store_apply_change(store, create_send(store, "t", 0, (int64_t[]){0, 1, 2, 3}, 4,
                                          (float[]){1, 1, 2, 2, 3, 3, 4, 4}));
    return workdir_create(nullptr, &fixture->directory);
}

static int free_fixture(void **context)
{
    struct fixture *fixture = *context;
    assert_clear_releases_memory(&fixture->store);
    assert_clear_releases_memory(&fixture->restored);
    relocations_clear(&fixture->relocations);
    catalog_clear(&fixture->catalog);
    close_fd(&fixture->fd);
    workdir_remove(&fixture->directory);
    free(fixture);
    return 0;
}

static const struct state STEP_1 = {.job = 7, .save = FINAL_SAVE, .shard_count = 1, .step = 1};

/* Discards the changes. */
static void write_checkpoint(struct fixture *fixture, struct part part, struct change **changes,
                             size_t change_count)
{
    AUTO_FREE char *path = format_string("%s/vars.0.1.checkpoint", fixture->directory.path);
    fixture->fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    struct snapshot snapshot = {part, &fixture->store, (const struct change **)changes,
                                change_count};
    assert_int_equal(checkpoint_write(fixture->fd, &snapshot), 0);
    assert_int_equal(catalog_read(&fixture->catalog, fixture->directory.path), 0);
    for (size_t i = 0; i < change_count; i++)
        change_discard(changes[i]);
}

static int restore_shard(struct fixture *fixture, const struct state *state, size_t index,
                         size_t count)
{
    return restore_state(&fixture->catalog, state, (struct shard_position){index, count},
                         &fixture->restored, &fixture->relocations);
}

static void test_restore_of_current_file_equals_store(void **context)
{
    struct fixture *fixture = *context;
    store_apply_change(&fixture->store, create_rate_change(&fixture->store, "t", 0, 1, 0.25));
    write_checkpoint(fixture, (struct part){STEP_1}, nullptr, 0);
    assert_int_equal(restore_shard(fixture, &STEP_1, 0, 1), true);
    assert_true(read_element(&fixture->restored, "w", 0) == -1 &&
                read_element(&fixture->restored, "t", 3) == -4);
    const struct variable *table = store_find_variable(&fixture->restored, "t");
    assert_true(table->rate == 0.25 && table->spec.rate == 1 && table->update_count == 1);
}

static void test_restore_of_later_step_replays_gradients(void **context)
{
    struct fixture *fixture = *context;
    struct store *store = &fixture->store;
    struct change *changes[] = {
        create_send(store, "t", 0, (int64_t[]){3, 9}, 2, (float[]){2, 2, 4, 4}),
        create_send(store, "w", 0, nullptr, 1, (float[]){6, 6}),
        create_send(store, "t", 1, (int64_t[]){3}, 1, (float[]){8, 8}),
    };
    write_checkpoint(fixture, (struct part){STEP_1, .ready_count = 2}, changes, COUNT(changes));
    assert_int_equal(restore_shard(fixture, &STEP_1, 0, 1), true);
    assert_true(read_element(&fixture->restored, "t", 3) == -4);

    struct state step_2 = STEP_1;
    step_2.step = 2;
    assert_int_equal(restore_shard(fixture, &step_2, 0, 1), false);
    const struct store *restored = &fixture->restored;
    assert_true(read_element(restored, "w", 0) == -4 && read_element(restored, "t", 0) == -1);
    assert_true(read_element(restored, "t", 3) == -9 && read_element(restored, "t", 9) == -2);
    assert_int_equal(store_count_rows(restored), 5);
}

static void test_restore_replays_only_committed_changes(void **context)
{
    struct fixture *fixture = *context;
    struct store *store = &fixture->store;
    store_apply_change(store, create_rate_change(store, "t", 0, 5, 0.25));
    struct change *changes[] = {
        create_rate_change(store, "new", 0, 6, 2),
        create_declaration(store, "new", true, RULE_SGD),
        create_rate_change(store, "t", 2, 4, 8), /* superseded by the rate that is in effect */
        create_rate_change(store, "w", 3, 6, 8), /* not committed */
        create_rate_change(store, "other", 4, 6, 8),
    };
    changes[1]->request.rank = 1;
    write_checkpoint(fixture,
                     (struct part){STEP_1, .prepared_ranks = {(int64_t[]){0, 1, 2, 3, 4}, 5}},
                     changes, COUNT(changes));
    struct state committed = STEP_1;
    committed.commit_counts = (struct integer_list){(int64_t[]){1, 1, 1, 0, 1}, 5};
    assert_int_equal(restore_shard(fixture, &committed, 0, 1), false);
    assert_int_equal(store_count_variables(&fixture->restored), 3);
    assert_true(store_find_variable(&fixture->restored, "new")->spec.is_table);
    assert_true(store_find_variable(&fixture->restored, "t")->rate == 0.25);
    assert_true(store_find_variable(&fixture->restored, "w")->rate == 1);
}

static void test_resharding_assigns_each_item_to_one_shard(void **context)
{
    struct fixture *fixture = *context;
    write_checkpoint(fixture, (struct part){STEP_1}, nullptr, 0);
    size_t row_count = 0, dense_count = 0;
    for (size_t shard = 0; shard < 3; shard++) {
        assert_int_equal(restore_shard(fixture, &STEP_1, shard, 3), false);
        assert_true(read_element(&fixture->restored, "t", (int64_t)shard) == -1 - (float)shard);
        bool has_dense = store_find_variable(&fixture->restored, "w");
        assert_int_equal(relocations_check_name(fixture->relocations, "w"), has_dense ? 0 : -1);
        dense_count += has_dense;
        row_count += store_count_rows(&fixture->restored);
    }
    assert_true(row_count == 4 && dense_count == 1);
}

static void test_restore_with_any_corrupt_byte_names_file(void **context)
{
    struct fixture *fixture = *context;
    struct change *change =
        create_send(&fixture->store, "t", 0, (int64_t[]){9}, 1, (float[]){2, 2});
    write_checkpoint(fixture, (struct part){STEP_1, .ready_count = 1}, &change, 1);
    struct state step_2 = STEP_1;
    step_2.step = 2;
    off_t file_size = lseek(fixture->fd, 0, SEEK_END);
    for (off_t offset = 0; offset < file_size; offset++) {
        unsigned char byte;
        assert_int_equal(pread(fixture->fd, &byte, 1, offset), 1);
        assert_int_equal(pwrite(fixture->fd, &(unsigned char){byte ^ 1U << offset % 8}, 1, offset),
                         1);
        assert_fails_with(restore_shard(fixture, &step_2, 0, 1) < 0,
                          "vars.0.1.checkpoint: the file is damaged");
        assert_int_equal(get_error_code(), ERROR_CORRUPT_FILE);
        assert_null(fixture->restored.variables);
        assert_int_equal(pwrite(fixture->fd, &byte, 1, offset), 1);
    }
    assert_int_equal(restore_shard(fixture, &step_2, 0, 1), false);
    for (off_t size = file_size - 1; size >= 0; size--) {
        assert_int_equal(ftruncate(fixture->fd, size), 0);
        assert_fails_with(restore_shard(fixture, &step_2, 0, 1) < 0, "the file is damaged");
    }
}

static void test_reader_with_open_catalog_survives_removal(void **context)
{
    struct fixture *fixture = *context;
    fixture->catalog.keeps_files_open = true;
    write_checkpoint(fixture, (struct part){STEP_1}, nullptr, 0);
    assert_int_equal(unlink(fixture->catalog.entries->part.path), 0);
    AUTO_CHECKPOINT_READER reader;
    assert_int_equal(
        checkpoint_reader_open(&reader, fixture->catalog.entries, &STEP_1, false, nullptr), 0);
    assert_int_equal(checkpoint_reader_advance(&reader), 1);
    assert_string_equal(reader.variable->name, "w");
    assert_int_equal(checkpoint_reader_advance(&reader), 1);
    assert_int_equal(reader.row_count, 4);
    assert_int_equal(checkpoint_reader_advance(&reader), 0);
}

#define FIXTURE_TEST(test) cmocka_unit_test_setup_teardown(test, create_fixture, free_fixture)
RUN_TESTS(FIXTURE_TEST(test_restore_of_current_file_equals_store),
          FIXTURE_TEST(test_restore_of_later_step_replays_gradients),
          FIXTURE_TEST(test_restore_replays_only_committed_changes),
          FIXTURE_TEST(test_resharding_assigns_each_item_to_one_shard),
          FIXTURE_TEST(test_restore_with_any_corrupt_byte_names_file),
          FIXTURE_TEST(test_reader_with_open_catalog_survives_removal))
