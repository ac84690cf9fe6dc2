/* Resumes, restores and saves a shard. */
#include "vars/server/persistence.h"

#include "base/error.h"
#include "base/log.h"
#include "vars/checkpoint/autosave.h"
#include "vars/server/job.h"

static int load_state(struct shard *shard, const struct catalog *catalog, const struct state *state,
                      struct shard_position position)
{
    job_end(shard);
    shard->restore_count++;
    int equals_one_file =
        restore_state(catalog, state, position, &shard->store, &shard->relocations);
    shard->step = equals_one_file < 0 ? 0 : state->step;
    shard_set_origin(shard, equals_one_file < 0 ? nullptr : state, position);
    if (equals_one_file < 0)
        return -1;
    /* A .same file must refer to a file with variables, and never to another .same file. */
    archive_record_checkpoint(
        &shard->archive,
        equals_one_file ? &catalog_find_data(catalog, state, (int64_t)position.index)->part.state
                        : state);
    shard->is_modified = !equals_one_file;
    shard_notify_data(shard);
    return 0;
}

static int wrap_resume_error(const struct state *state)
{
    if (get_error_code() == ERROR_CORRUPT_FILE)
        return fail("cannot resume from %s; if the file cannot be repaired, remove it to resume "
                    "from the previous checkpoint",
                    get_error_message());
    return fail("cannot resume from step %jd: %s", (intmax_t)(state ? state->step : 0),
                get_error_message());
}

int shard_restore(struct shard *shard, const struct state *state, struct shard_position position)
{
    AUTO_CATALOG catalog = archive_list_service_files(&shard->archive, state->job);
    int64_t previous_step = shard->step;
    /* Checking first preserves the variables in memory if a file is missing. */
    if (restore_check_files(&catalog, state, position) < 0 ||
        load_state(shard, &catalog, state, position) < 0)
        return wrap_resume_error(state);
    log_warning("went from step %jd to the checkpoint of step %jd, the latest that is complete",
                (intmax_t)previous_step, (intmax_t)shard->step);
    return 0;
}

int shard_resume(struct shard *shard)
{
    const struct archive *archive = &shard->archive;
    AUTO_CATALOG catalog = archive_list_service_files(archive, 0);
    AUTO_STATE_LIST states =
        catalog_find_complete_states(&catalog, (int)archive->local_position.count);
    struct shard_position position;
    const struct state *state = archive_choose_state(archive, &catalog, &states, &position);
    if (catalog_check_newer_files(&catalog, state, archive->shard_name) < 0 ||
        (state && load_state(shard, &catalog, state, position) < 0))
        return wrap_resume_error(state);
    if (state)
        log_warning("resumed from the checkpoint of step %jd", (intmax_t)shard->step);
    return state != nullptr;
}

static int write_snapshot(struct shard *shard, const struct snapshot *snapshot)
{
    return archive_save(&shard->archive, snapshot, shard->origin, &shard->is_modified);
}

int shard_save(struct shard *shard, const struct snapshot *snapshot)
{
    if (!shard->archive.directory)
        return fail("the service was started without --checkpoint-dir");
    return archive_lock_directory(&shard->archive) < 0 ? -1 : write_snapshot(shard, snapshot);
}

/* If the job is still at its origin, other shards may not have begun it, so that is saved too. */
static int write_final_snapshots(struct shard *shard)
{
    if (shard->job.event_count == 0 && shard->origin &&
        write_snapshot(shard, &(struct snapshot){shard_get_origin_part(shard), &shard->store}) < 0)
        return -1;
    if (!shard->job.id)
        return 0;
    AUTO_SNAPSHOT snapshot = job_create_snapshot(shard, FINAL_SAVE);
    return write_snapshot(shard, &snapshot);
}

static int autosave_shard(struct shard *shard)
{
    struct archive *archive = &shard->archive;
    /* Shards of different stacks can have the same name, but never the same position. */
    free(archive->shard_name);
    archive->shard_name = format_string("%s.%zu", archive->service_name, shard->position.index);
    if (!(archive->directory = autosave_create_directory(shard->first_job_id)) ||
        write_final_snapshots(shard) < 0)
        return -1;
    if (shard->store.variables)
        log_warning("saved step %jd in %s; to resume or export it, pass that as --checkpoint-dir",
                    (intmax_t)shard->step, archive->directory);
    autosave_finish(archive->directory, shard->job.id, archive->local_position.count,
                    shard->position.count, shard->start_time);
    return 0;
}

static void log_discarded_variables(const struct shard *shard)
{
    size_t variable_count = store_count_variables(&shard->store),
           row_count = store_count_rows(&shard->store);
    if (variable_count > 0)
        log_warning("discarding %zu variable%s and %zu row%s at step %jd", variable_count,
                    variable_count == 1 ? "" : "s", row_count, row_count == 1 ? "" : "s",
                    (intmax_t)shard->step);
}

/* A shard of several writes a part even if it is unmodified, since the others may have changed. */
static bool needs_final_save(const struct shard *shard)
{
    if (!shard->job.id && !shard->origin)
        return false;
    if (shard->job.id && (shard->is_modified || shard->position.count > 1))
        return true;
    return shard->archive.data_state.shard_count > 0 &&
           !archive_has_last_checkpoint(&shard->archive, shard->position);
}

int shard_save_at_stop(struct shard *shard)
{
    if (shard->autosaves)
        return shard->job.id && (shard->store.variables || shard->position.count > 1)
                   ? autosave_shard(shard)
                   : 0;
    if (!shard->archive.directory) {
        log_discarded_variables(shard);
        return 0;
    }
    if (!needs_final_save(shard))
        return 0;
    return archive_lock_directory(&shard->archive) < 0 ? -1 : write_final_snapshots(shard);
}
