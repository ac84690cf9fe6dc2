/* Allocates, fills and reads back a candidate's tensors. */
#include "session/measure/arguments.h"

#include "base/error.h"
#include "os/memory.h"
#include "session/transfer.h"

#include <sys/mman.h>

enum { PADDING_BYTE = 0xa5 };
constexpr size_t HEAP_TENSOR_SIZE_MAX = KIB(128);
constexpr size_t GUARD_SIZE = MIB(1);
constexpr size_t RESIDENT_SIZE_MAX = MIB(16);

struct argument_buffer {
    DLTensor descriptor;
    size_t size;
    enum argument_role role;
    uint64_t source_hash;    /* of what determines its values; 0 until it is filled */
    uint64_t signature_hash; /* of the layout that it was filled in */
    uint64_t contents_hash;
    char *pages; /* between two guards, on a CPU */
    size_t pages_size;
    struct tensor *tensor; /* on any other device */
};

static size_t round_up_to_pages(size_t size)
{
    return roundup(size, (size_t)getpagesize());
}

static void free_buffer(struct argument_buffer *buffer)
{
    if (buffer->pages)
        munmap(buffer->pages - GUARD_SIZE, buffer->pages_size + 2 * GUARD_SIZE);
    object_release(buffer->tensor);
    *buffer = (struct argument_buffer){};
}

/* Private anonymous pages, as malloc() maps for TVM, so the same huge page policy applies. */
static int map_guarded_pages(struct argument_buffer *buffer, size_t index)
{
    /* malloc() packs small tensors. At equal page offsets they would alias in the cache. */
    size_t used_size = roundup(buffer->size, (size_t)TENSOR_ALIGNMENT);
    if (used_size < HEAP_TENSOR_SIZE_MAX)
        used_size += index * (used_size + TENSOR_ALIGNMENT) % (size_t)getpagesize();
    size_t size = round_up_to_pages(used_size);
    char *start =
        mmap(nullptr, size + 2 * GUARD_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return fail("%m");
    buffer->pages = start + GUARD_SIZE;
    buffer->pages_size = size;
    buffer->descriptor.data = buffer->pages + size - used_size;
    return 0;
}

static int allocate_buffer(struct argument_buffer *buffer, const struct runtime *runtime,
                           const struct job_argument *argument, size_t index,
                           enum argument_role role)
{
    size_t size = get_layout_size(&argument->layout);
    DLTensor memory = buffer->descriptor;
    bool is_reusable = memory.data && buffer->size == size && buffer->role == role &&
                       memory.device.device_type == argument->descriptor.device.device_type;
    if (!is_reusable)
        free_buffer(buffer);
    buffer->descriptor = argument->descriptor;
    buffer->size = size;
    buffer->role = role;
    if (!is_reusable && is_cpu(argument->descriptor.device))
        return map_guarded_pages(buffer, index);
    if (!is_reusable) {
        if (!(buffer->tensor = runtime->allocate_tensor(&argument->descriptor, size, nullptr)))
            return -1;
        memory = buffer->tensor->descriptor;
    }
    buffer->descriptor.data = memory.data;
    buffer->descriptor.byte_offset = memory.byte_offset;
    return 0;
}

struct filling {
    const struct job *job;
    const struct task_entry *entry;
    const struct layout *layout;
    struct argument_buffer *buffer;
};

static int produce_contents(void *elements, size_t size, void *context)
{
    const struct filling *filling = context;
    const struct task_entry *entry = filling->entry;
    if (entry->literal_offset)
        arrange_test_data(filling->job->task.data + entry->literal_offset, entry->element_count,
                          filling->layout, elements);
    else
        generate_test_data(&entry->spec, filling->layout, elements);
    if (entry->role == ARGUMENT_UNKNOWN)
        filling->buffer->contents_hash = hash_bytes(elements, size);
    return 0;
}

static int fill_buffer(const struct runtime *runtime, struct filling *filling)
{
    const struct argument_buffer *buffer = filling->buffer;
    if (!buffer->pages)
        return transfer_fill(runtime, &buffer->descriptor, buffer->size, true, produce_contents,
                             filling);
    if (mprotect(buffer->pages, buffer->pages_size, PROT_READ | PROT_WRITE) < 0)
        return fail("%m");
    populate_pages(buffer->pages, buffer->pages_size);
    char *data = buffer->descriptor.data, *end = data + buffer->size;
    memset(buffer->pages, PADDING_BYTE, (size_t)(data - buffer->pages));
    memset(end, PADDING_BYTE, (size_t)(buffer->pages + buffer->pages_size - end));
    produce_contents(data, buffer->size, filling);
    if (buffer->role == ARGUMENT_INPUT &&
        mprotect(buffer->pages, buffer->pages_size, PROT_READ) < 0)
        return fail("%m");
    return 0;
}

/* All data sets share the outputs of the first. */
static struct filling get_filling(const struct arguments *arguments, const struct job *job,
                                  uint32_t set, size_t index)
{
    const struct task_entry *entry = get_task_entry(job, set, index);
    size_t slot = entry->role == ARGUMENT_OUTPUT ? 0 : set % arguments->slot_count;
    return (struct filling){job, entry, &job->arguments[index].layout,
                            &arguments->buffers[slot * arguments->argument_count + index]};
}

uint32_t count_resident_sets(const struct job *job)
{
    uint64_t input_size = 0;
    for (size_t i = 0; i < job->header.argument_count; i++)
        if (get_task_entry(job, 0, i)->role != ARGUMENT_OUTPUT)
            input_size += get_layout_size(&job->arguments[i].layout);
    uint32_t set_count = job->header.set_count;
    return input_size * set_count <= RESIDENT_SIZE_MAX ? set_count : 1;
}

/* Generated elements are independent, so their order matters only if the outputs are checked. */
static bool accepts_any_layout(const struct filling *filling)
{
    return filling->job->request.mode == MEASURE_TIME && !filling->entry->literal_offset;
}

static int prepare_buffer(const struct runtime *runtime, struct filling filling, size_t index)
{
    const struct job_argument *argument = &filling.job->arguments[index];
    struct argument_buffer *buffer = filling.buffer;
    uint64_t sources[] = {filling.job->request.task_id,
                          hash_bytes(filling.entry, sizeof *filling.entry)};
    uint64_t source_hash = hash_bytes(sources, sizeof sources) | 1;
    if (allocate_buffer(buffer, runtime, argument, index, filling.entry->role) < 0)
        return -1;
    if (buffer->role == ARGUMENT_OUTPUT ||
        (buffer->source_hash == source_hash &&
         (buffer->signature_hash == argument->signature_hash || accepts_any_layout(&filling))))
        return 0;
    buffer->source_hash = 0;
    if (fill_buffer(runtime, &filling) < 0)
        return -1;
    buffer->source_hash = source_hash;
    buffer->signature_hash = argument->signature_hash;
    return 0;
}

int arguments_prepare(struct arguments *arguments, const struct runtime *runtime,
                      const struct job *job)
{
    size_t count = job->header.argument_count, slot_count = count_resident_sets(job);
    if (arguments->argument_count != count || arguments->slot_count != slot_count) {
        arguments_clear(arguments);
        *arguments = (struct arguments){
            .buffers = check_allocation(calloc(count * slot_count + 1, sizeof *arguments->buffers)),
            .argument_count = count,
            .slot_count = slot_count,
            .values = check_allocation(calloc(count + 1, sizeof *arguments->values))};
    }
    for (uint32_t set = job->first_set; set < job->end_set; set++)
        for (size_t i = 0; i < count; i++)
            if (prepare_buffer(runtime, get_filling(arguments, job, set, i), i) < 0)
                return wrap_error("cannot allocate %zu bytes for argument %zu: %s",
                                  get_layout_size(&job->arguments[i].layout), i,
                                  get_error_message());
    return 0;
}

int arguments_select_set(struct arguments *arguments, const struct runtime *runtime,
                         const struct job *job, uint32_t set)
{
    for (size_t i = 0; i < arguments->argument_count; i++) {
        struct filling filling = get_filling(arguments, job, set, i);
        struct argument_buffer *buffer = filling.buffer;
        arguments->values[i] = DESCRIPTOR_VALUE(&buffer->descriptor);
        if (buffer->role == ARGUMENT_UNKNOWN)
            buffer->source_hash = 0; /* for an executor that outlives this candidate */
        if (buffer->role == ARGUMENT_OUTPUT && fill_buffer(runtime, &filling) < 0)
            return wrap_error("cannot allocate %zu bytes for argument %zu: %s", buffer->size, i,
                              get_error_message());
    }
    return 0;
}

static struct argument_buffer *get_selected_buffer(const struct arguments *arguments, size_t index)
{
    return CONTAINER_OF(arguments->values[index].descriptor, struct argument_buffer, descriptor);
}

const void *arguments_read(struct arguments *arguments, const struct runtime *runtime, size_t index)
{
    const struct argument_buffer *buffer = get_selected_buffer(arguments, index);
    if (buffer->pages)
        return buffer->descriptor.data;
    free(arguments->host_copy);
    if (!(arguments->host_copy = malloc(buffer->size + 1)))
        return fail_null("cannot allocate %zu bytes to read argument %zu", buffer->size, index);
    return transfer_to_host(runtime, &buffer->descriptor, arguments->host_copy, buffer->size) < 0
               ? nullptr
               : arguments->host_copy;
}

bool arguments_is_modified(const struct arguments *arguments, size_t index, const void *contents)
{
    const struct argument_buffer *buffer = get_selected_buffer(arguments, index);
    return hash_bytes(contents, buffer->size) != buffer->contents_hash;
}

static char *describe_access(const struct argument_buffer *buffer, size_t index, const char *verb,
                             uintptr_t address)
{
    intmax_t offset = (intptr_t)(address - (uintptr_t)buffer->descriptor.data);
    if (offset >= 0 && (size_t)offset < buffer->size)
        return format_string("the kernel wrote byte %jd of argument %zu, which is an input", offset,
                             index);
    return format_string("the kernel %s byte %jd of argument %zu, which has %zu bytes", verb,
                         offset, index, buffer->size);
}

static const char *find_overwritten_padding(const char *start, const char *end)
{
    for (; start < end; start++)
        if ((uint8_t)*start != PADDING_BYTE)
            return start;
    return nullptr;
}

int arguments_check_padding(const struct arguments *arguments)
{
    for (size_t i = 0; i < arguments->argument_count; i++) {
        const struct argument_buffer *buffer = get_selected_buffer(arguments, i);
        if (!buffer->pages || buffer->role == ARGUMENT_INPUT)
            continue;
        const char *data = buffer->descriptor.data;
        const char *found = find_overwritten_padding(buffer->pages, data);
        if (!found)
            found =
                find_overwritten_padding(data + buffer->size, buffer->pages + buffer->pages_size);
        if (found) {
            AUTO_FREE char *description = describe_access(buffer, i, "wrote", (uintptr_t)found);
            return fail("%s", description);
        }
    }
    return 0;
}

char *arguments_explain_fault(const struct arguments *arguments, uintptr_t address)
{
    for (size_t i = 0; i < arguments->slot_count * arguments->argument_count; i++) {
        const struct argument_buffer *buffer = &arguments->buffers[i];
        uintptr_t start = (uintptr_t)buffer->pages - GUARD_SIZE;
        if (buffer->pages && address - start < buffer->pages_size + 2 * GUARD_SIZE)
            return describe_access(buffer, i % arguments->argument_count, "accessed", address);
    }
    return nullptr;
}

void arguments_clear(struct arguments *arguments)
{
    for (size_t i = 0; i < arguments->slot_count * arguments->argument_count; i++)
        free_buffer(&arguments->buffers[i]);
    free(arguments->buffers);
    free(arguments->values);
    free(arguments->host_copy);
    *arguments = (struct arguments){};
}
