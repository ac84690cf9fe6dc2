/* Reads the environment variables of rpcstack run, torchrun, Open MPI and Slurm. */
#include "vars/client/identity.h"

#include "base/error.h"
#include "base/text.h"
#include "vars/protocol/messages.h"

#include <stdio.h>

/* The innermost launcher is first: Slurm often starts torchrun. */
static const struct launcher {
    const char *rank_variable, *rank_count_variable, *label_variables[2];
    bool is_label_unique;
} launchers[] = {
    {"RPCSTACK_RANK", "RPCSTACK_RANKS", {"RPCSTACK_LAUNCH_ID"}, true},
    {"RANK", "WORLD_SIZE", {"TORCHELASTIC_RUN_ID"}},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", {"PMIX_NAMESPACE"}, true},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", {"SLURM_JOB_ID", "SLURM_STEP_ID"}, true},
    {"SLURM_PROCID", "SLURM_NTASKS", {"SLURM_JOB_ID"}},
};

static const char *get_variable_or_empty(const char *name)
{
    const char *value = name ? getenv(name) : nullptr;
    return value ? value : "";
}

static const struct launcher *find_launcher()
{
    for (size_t i = 0; i < COUNT(launchers); i++)
        if (getenv(launchers[i].rank_variable) && getenv(launchers[i].rank_count_variable))
            return &launchers[i];
    return nullptr;
}

static int parse_variable(const char *name, long long minimum, long long *value)
{
    return parse_integer(getenv(name), minimum, VARS_RANKS_MAX, value) < 0
               ? fail("%s: %s", name, get_error_message())
               : 0;
}

int identity_read_environment(struct identity *identity)
{
    const struct launcher *launcher = find_launcher();
    long long rank = 0, rank_count = 1;
    if (launcher && (parse_variable(launcher->rank_variable, 0, &rank) < 0 ||
                     parse_variable(launcher->rank_count_variable, 1, &rank_count) < 0)) {
        if (identity->rank < 0 || identity->rank_count == 0)
            return -1;
        launcher = nullptr;
    }
    identity->rank = identity->rank < 0 ? (int)rank : identity->rank;
    identity->rank_count = identity->rank_count ? identity->rank_count : (int)rank_count;
    /* With another number of ranks, the job is not this launch alone. */
    if (launcher && identity->rank_count == rank_count &&
        *get_variable_or_empty(launcher->label_variables[0])) {
        snprintf(identity->label, sizeof identity->label, "%s %s",
                 get_variable_or_empty(launcher->label_variables[0]),
                 get_variable_or_empty(launcher->label_variables[1]));
        identity->is_label_unique = launcher->is_label_unique;
    }
    const char *job_name = getenv("RPCSTACK_JOB");
    if (job_name) {
        snprintf(identity->label, sizeof identity->label, "%s", job_name);
        identity->is_label_unique = *job_name != '\0';
    }
    return 0;
}
