/* Checks every count and offset that a tuner sends, so that the rest of the code can trust them. */
#include "session/measure/job.h"

#include "base/error.h"
#include "protocol/tvm/decode.h"
#include "session/measure/elements.h"

#include <math.h>

constexpr double GENERATED_VALUE_MAX = 0x1p62;

uint64_t hash_bytes(const void *data, size_t size)
{
    uint64_t hash = size;
    for (size_t offset = 0; offset < size; offset += sizeof hash) {
        uint64_t word = 0;
        if (size - offset >= sizeof word)
            memcpy(&word, (const char *)data + offset, sizeof word);
        else
            memcpy(&word, (const char *)data + offset, size - offset);
        hash = ((hash << 29 | hash >> 35) ^ word) * 0x9e3779b97f4a7c15;
    }
    return hash;
}

/* Returns nullptr, and leaves nothing to take, if `rest` is too short. */
static const void *take_bytes(struct span *rest, uint64_t size)
{
    const char *start = rest->data;
    *rest = start && size <= rest->size ? (struct span){start + size, rest->size - (size_t)size}
                                        : (struct span){};
    return rest->data ? start : nullptr;
}

static int parse_argument(struct span *rest, DLDevice device, struct job_argument *argument)
{
    const struct signature_entry *entry = take_bytes(rest, sizeof *entry);
    if (!entry || entry->dimension_count > TENSOR_DIMENSIONS_MAX ||
        entry->digit_count > LAYOUT_DIGIT_COUNT_MAX || entry->table_size % 2 != 0)
        return fail("the signature is missing, or exceeds a limit");
    struct layout *layout = &argument->layout;
    const int64_t *shape = take_bytes(rest, entry->dimension_count * sizeof *shape);
    layout->digits = take_bytes(rest, entry->digit_count * sizeof *layout->digits);
    const uint32_t *table = take_bytes(rest, (uint64_t)entry->table_size * sizeof *table);
    if (!table)
        return fail("the signature is truncated");
    argument->descriptor = (DLTensor){.device = device,
                                      .ndim = (int)entry->dimension_count,
                                      .dtype = entry->dtype,
                                      .shape = (int64_t *)shape};
    size_t scalar_count, size;
    if (get_tensor_size(&argument->descriptor, PACKS_ALL_BUT_UINT1, &scalar_count, &size) < 0)
        return -1;
    layout->type = get_element_type(entry->dtype);
    layout->element_count = size / (layout->type.bits / 8U);
    layout->digit_count = entry->digit_count;
    layout->table = entry->table_size ? table : nullptr;
    argument->signature_hash = hash_bytes(entry, (size_t)(rest->data - (const char *)entry));
    if (layout->table && entry->table_size < layout->element_count)
        return fail("the layout table has %u entries for %zu elements", entry->table_size,
                    layout->element_count);
    return 0;
}

static bool is_array_in_task(const struct job *job, uint64_t offset, uint64_t size)
{
    return offset == 0 ||
           (offset % 8 == 0 && offset <= job->task.size && size <= job->task.size - offset);
}

static bool is_valid_spec(const struct data_spec *spec, DLDataType type)
{
    double largest = fmax(fabs((double)spec->low), fabs((double)spec->high));
    return spec->low <= spec->high && largest <= 0x1p32 && spec->high - spec->low <= UINT32_MAX &&
           spec->density >= 0 &&
           (!is_integer_type(type) || largest * fabs(spec->scale) < GENERATED_VALUE_MAX);
}

static int check_entry(const struct job *job, const struct task_entry *entry,
                       const struct layout *layout)
{
    uint64_t count = entry->element_count, width = layout->type.bits / 8U;
    bool is_packed = layout->table || layout->digit_count > 0;
    bool is_constant = entry->spec.low == entry->spec.high && !entry->literal_offset;
    if (count != layout->element_count &&
        (entry->expected_offset || !(layout->table || is_constant)))
        return fail("the candidate has %zu elements, but its task has %ju", layout->element_count,
                    (uintmax_t)count);
    if (entry->role > ARGUMENT_UNKNOWN || !is_valid_spec(&entry->spec, layout->type) ||
        !is_array_in_task(job, entry->literal_offset, count * width) ||
        !is_array_in_task(job, entry->expected_offset, count * (width + 1)) ||
        (entry->expected_offset && is_packed))
        return fail("the task has an invalid role, range or offset");
    return 0;
}

int parse_job(struct job *job)
{
    struct span task = job->task, signature = job->signature;
    const struct task_header *header = take_bytes(&task, sizeof *header);
    if (!header || header->argument_count > ARGUMENTS_MAX ||
        header->set_count > TASK_SET_COUNT_MAX || header->timed_set_count < 1 ||
        header->timed_set_count > header->set_count ||
        !take_bytes(&task, sizeof(struct task_entry) * header->set_count * header->argument_count))
        return fail("the task of %zu bytes has an invalid header", job->task.size);
    job->header = *header;
    job->arguments = check_allocation(calloc(header->argument_count + 1, sizeof *job->arguments));
    DLDevice device = {(DLDeviceType)job->request.device_type, 0};
    for (size_t i = 0; i < header->argument_count; i++) {
        int status = parse_argument(&signature, device, &job->arguments[i]);
        for (size_t set = 0; set < header->set_count && status == 0; set++)
            status = check_entry(job, get_task_entry(job, set, i), &job->arguments[i].layout);
        if (status < 0)
            return wrap_error("argument %zu: %s", i, get_error_message());
    }
    if (signature.size > 0)
        return fail("the candidate has more arguments than the %u of its task",
                    header->argument_count);
    return 0;
}
