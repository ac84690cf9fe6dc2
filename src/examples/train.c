/*
 * Trains a click model, logistic regression on sparse features, through the variable service:
 *
 *     rpcstack run --vars 2 --ranks 4 -- build/examples/train [options] [LIBSVM-FILE]
 *
 * The ranks divide each batch, so the result is that of one process, whatever their number.
 */
#include <rpcstack/vars.h>

#include <ctype.h>
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH_SIZE = 1024, GENERATED_COUNT = 100000, FIELD_COUNT = 13, HELD_OUT_INTERVAL = 10 };

/* The features of example i are those from starts[i] up to starts[i + 1]. */
struct examples {
    size_t count, feature_count;
    size_t *starts;
    int64_t *ids;
    float *values, *labels;
};

static void *resize_array(void *array, size_t size)
{
    void *resized = realloc(array, size);
    if (!resized)
        err(1, "cannot allocate memory for the examples");
    return resized;
}

/* Arrays double whenever their length reaches a power of two. */
static void *grow_array(void *array, size_t length, size_t element_size)
{
    return length & (length - 1) ? array : resize_array(array, (2 * length + 2) * element_size);
}

static void add_feature(struct examples *set, int64_t id, float value)
{
    set->ids = grow_array(set->ids, set->feature_count, sizeof(int64_t));
    set->values = grow_array(set->values, set->feature_count, sizeof(float));
    set->ids[set->feature_count] = id;
    set->values[set->feature_count++] = value;
}

static void end_example(struct examples *set, float label)
{
    set->starts = grow_array(set->starts, set->count, sizeof(size_t));
    set->labels = grow_array(set->labels, set->count, sizeof(float));
    set->starts[0] = 0;
    set->labels[set->count++] = label;
    set->starts[set->count] = set->feature_count;
}

/* Each field has a few common values and many rare ones, and each value a hidden effect. */
static void generate_examples(struct examples sets[2], unsigned short seed)
{
    unsigned short random[3] = {1, 2, seed};
    for (int i = 0; i < GENERATED_COUNT; i++) {
        struct examples *set = &sets[i % HELD_OUT_INTERVAL == 0];
        double logit = -0.5;
        for (int64_t field = 0; field < FIELD_COUNT; field++) {
            int64_t id = field << 32 | (int64_t)pow(20000, erand48(random));
            logit += sin((double)(id % 1000003) * 12.9898);
            add_feature(set, id, 1);
        }
        end_example(set, erand48(random) < 1 / (1 + exp(-logit)));
    }
}

/* Lines are "LABEL INDEX:VALUE ...", and a label above 0 is a click. */
static void read_libsvm(struct examples sets[2], const char *path)
{
    FILE *file = fopen(path, "r");
    char *line = nullptr, *end;
    if (!file)
        err(1, "%s", path);
    for (size_t number = 1, capacity = 0; getline(&line, &capacity, file) > 0; number++) {
        line[strcspn(line, "#")] = '\0';
        char *word = strtok(line + (strncmp(line, "\xef\xbb\xbf", 3) ? 0 : 3), " \t\r\n");
        if (!word)
            continue;
        struct examples *set = &sets[(sets[0].count + sets[1].count) % HELD_OUT_INTERVAL == 0];
        double label = strtod(word, &end);
        if (*end || !(label == 1 || label == 0 || label == -1))
            errx(1, "%s:%zu: the label '%s' is none of 1, 0 and -1", path, number, word);
        while ((word = strtok(nullptr, " \t\r\n"))) {
            if (strncmp(word, "qid:", 4) == 0)
                continue;
            int64_t id = (int64_t)strtoull(word, &end, 10);
            float value = isdigit(*word) && *end == ':' && end[1] ? strtof(end + 1, &end) : NAN;
            if (*end || !isfinite(value))
                errx(1, "%s:%zu: '%s' is not INDEX:VALUE", path, number, word);
            add_feature(set, id, value);
        }
        end_example(set, label > 0);
    }
    if (ferror(file) || sets[0].count == 0)
        errx(1, "%s: %s", path,
             ferror(file) ? "cannot read the file" : "at least two examples are needed");
    free(line);
    fclose(file);
}

static void check_status(int64_t status)
{
    if (status < 0)
        errx(1, "%s", rpcstack_error());
}

static rpcstack_var describe_floats(float *data, int64_t *shape, int ndim)
{
    return (rpcstack_var){
        .tensor = {data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, nullptr, 0}};
}

/*
 * Returns the summed log-loss of examples `start` up to `end`. Unless `gradient_scale` is 0, it
 * also starts sending their gradients, multiplied by it.
 */
static double run_batch(rpcstack_vars *vars, const struct examples *set, size_t start, size_t end,
                        float gradient_scale)
{
    /* Static, since the library borrows them until the next wait, in the next call. */
    static float *weights, *gradients, bias, bias_gradient;
    static int64_t no_id;
    size_t first = set->starts[start];
    int64_t shape[] = {(int64_t)(set->starts[end] - first), 1};
    size_t size = (size_t)shape[0] * sizeof(float) + 1;
    int64_t *batch_ids = set->ids ? set->ids + first : &no_id;

    rpcstack_var ids = {.tensor = {batch_ids, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape, nullptr, 0}};
    rpcstack_var rows = describe_floats(weights = resize_array(weights, size), shape, 2);
    rpcstack_var intercept = describe_floats(&bias, nullptr, 0);
    check_status(rpcstack_vars_prefetch(vars, nullptr, "weights", &ids, &rows, 0));
    check_status(rpcstack_vars_get(vars, nullptr, "bias", &intercept, 0));
    check_status(rpcstack_vars_wait(vars)); /* the step's only wait */

    double loss = 0;
    gradients = resize_array(gradients, size);
    bias_gradient = 0;
    for (size_t i = start; i < end; i++) {
        double logit = bias;
        for (size_t j = set->starts[i]; j < set->starts[i + 1]; j++)
            logit += weights[j - first] * set->values[j];
        loss += fmax(logit, 0) - logit * set->labels[i] + log1p(exp(-fabs(logit)));
        float logit_gradient = (float)(1 / (1 + exp(-logit)) - set->labels[i]) * gradient_scale;
        for (size_t j = set->starts[i]; j < set->starts[i + 1]; j++)
            gradients[j - first] = logit_gradient * set->values[j];
        bias_gradient += logit_gradient;
    }
    if (gradient_scale == 0)
        return loss;
    rows = describe_floats(gradients, shape, 2);
    rows.ids = batch_ids;
    intercept = describe_floats(&bias_gradient, nullptr, 0);
    check_status(rpcstack_vars_send(vars, nullptr, "weights", &rows, 0));
    check_status(rpcstack_vars_send(vars, nullptr, "bias", &intercept, 0));
    check_status(rpcstack_vars_batch_barrier(vars, nullptr, 0));
    return loss;
}

static void train_model(rpcstack_vars *vars, const struct examples *set, long steps,
                        long checkpoint_interval)
{
    size_t rank = (size_t)rpcstack_vars_rank(vars), ranks = (size_t)rpcstack_vars_ranks(vars);
    size_t batches = (set->count + BATCH_SIZE - 1) / BATCH_SIZE;
    rpcstack_var_spec spec = {.rule = "adagrad", .rate = 0.1, .epsilon = 1e-3};
    rpcstack_var scalar = describe_floats(nullptr, nullptr, 0),
                 row = describe_floats(nullptr, (int64_t[]){1}, 1);
    check_status(rpcstack_vars_declare(vars, nullptr, "bias", &scalar, &spec, 0));
    spec.is_table = 1;
    check_status(rpcstack_vars_declare(vars, nullptr, "weights", &row, &spec, 0));

    if (rank == 0 && rpcstack_vars_step(vars) > 0)
        printf("resuming from step %" PRId64 "\n", rpcstack_vars_step(vars));
    for (int64_t step; (step = rpcstack_vars_step(vars)) < steps;) {
        size_t start = (size_t)step % batches * BATCH_SIZE;
        size_t size = set->count - start < BATCH_SIZE ? set->count - start : BATCH_SIZE;
        /* The service divides the sum by the number of ranks. */
        run_batch(vars, set, start + size * rank / ranks, start + size * (rank + 1) / ranks,
                  (float)ranks / (float)size);
        if (checkpoint_interval == 0 || (step + 1) % checkpoint_interval != 0)
            continue;
        check_status(rpcstack_vars_checkpoint(vars, 0));
        if (rank == 0)
            printf("saved step %" PRId64 "\n", step + 1);
    }
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"steps", required_argument, nullptr, 0},
                                            {"checkpoint-every", required_argument, nullptr, 0},
                                            {"seed", required_argument, nullptr, 0},
                                            {}};
    long option_values[] = {300, 0, 1};
    char *end = "";
    int option, option_index;
    while ((option = getopt_long(argc, argv, "", options, &option_index)) == 0 &&
           (option_values[option_index] = strtol(optarg, &end, 10)) >= 0 && !*end)
        continue;
    if (option != -1 || argc - optind > 1)
        errx(2, "usage: train [--steps N] [--checkpoint-every N] [--seed N] [LIBSVM-FILE]");
    setlinebuf(stdout);

    static struct examples sets[2]; /* to train on, and held out */
    if (optind < argc)
        read_libsvm(sets, argv[optind]);
    else
        generate_examples(sets, (unsigned short)option_values[2]);
    rpcstack_vars *vars = rpcstack_vars_instance();
    check_status(vars ? 0 : -1);
    train_model(vars, &sets[0], option_values[0], option_values[1]);
    if (rpcstack_vars_rank(vars) == 0)
        printf("final loss %.9g\n",
               run_batch(vars, &sets[1], 0, sets[1].count, 0) / (double)sets[1].count);
    check_status(rpcstack_vars_complete(vars, 0));
    rpcstack_vars_close(vars);
    return 0;
}
