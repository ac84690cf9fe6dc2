/* Allocates and releases objects. */
#include "runtime/object.h"

#include "base/error.h"

void *object_new(size_t size, enum type type, void (*dispose)(struct object *))
{
    struct object *object = check_allocation(calloc(1, size));
    *object = (struct object){.type = type, .reference_count = 1, .dispose = dispose};
    return object;
}

void *object_retain(void *object)
{
    ((struct object *)object)->reference_count++;
    return object;
}

void object_release(void *pointer)
{
    struct object *object = pointer;
    if (!object || --object->reference_count > 0)
        return;
    if (object->dispose)
        object->dispose(object);
    free(object->label);
    free(object);
}

int return_object(struct value *result, void *object)
{
    if (!object)
        return -1;
    *result = (struct value){(int32_t)((struct object *)object)->type, .object = object};
    return 0;
}

static void dispose_blob(struct object *object)
{
    close_fd(&((struct blob *)object)->file);
}

int return_blob(struct value *result, enum type type, const void *data, size_t size)
{
    struct blob *blob = malloc(sizeof *blob + size + 1);
    if (!blob)
        return fail("cannot allocate %zu bytes for a result: out of memory", size);
    *blob = (struct blob){{type, 1, dispose_blob}, size, -1};
    if (data)
        memcpy(blob->data, data, size);
    blob->data[size] = '\0';
    return return_object(result, blob);
}

int return_text(struct value *result, const char *text)
{
    return return_blob(result, TYPE_STRING, text, strlen(text));
}

struct tensor *tensor_new(const DLTensor *descriptor, size_t size, void (*dispose)(struct object *))
{
    size_t shape_size = (size_t)descriptor->ndim * sizeof(int64_t);
    struct tensor *tensor = object_new(sizeof *tensor + shape_size, TYPE_TENSOR, dispose);
    tensor->size = size;
    tensor->descriptor = *descriptor;
    tensor->descriptor.strides = nullptr;
    tensor->descriptor.shape = (int64_t *)(tensor + 1);
    if (shape_size > 0)
        memcpy(tensor->descriptor.shape, descriptor->shape, shape_size);
    return tensor;
}

static void dispose_cpu_tensor(struct object *object)
{
    free(((struct tensor *)object)->descriptor.data);
}

/*
 * Uses ordinary pages, as TVM does: huge pages would make kernels faster here than in deployment.
 */
struct tensor *tensor_allocate_on_cpu(const DLTensor *descriptor, size_t size, size_t alignment)
{
    void *data;
    int error = posix_memalign(&data, MAX(alignment, TENSOR_ALIGNMENT), MAX(size, 1));
    if (error)
        return fail_null("cannot allocate a tensor of %zu bytes: %s", size, strerror(error));
    struct tensor *tensor = tensor_new(descriptor, size, dispose_cpu_tensor);
    tensor->descriptor.data = data;
    tensor->descriptor.byte_offset = 0;
    return tensor;
}

static bool is_compact(const DLTensor *descriptor)
{
    int64_t expected = 1;
    for (int i = descriptor->ndim - 1; i >= 0 && descriptor->strides; i--) {
        if (descriptor->shape[i] != 1 && descriptor->strides[i] != expected)
            return false;
        expected *= descriptor->shape[i];
    }
    return true;
}

struct tensor *tensor_wrap_foreign(const DLTensor *descriptor, enum packing packing,
                                   void (*dispose)(struct object *))
{
    size_t element_count = 0, size = 0;
    if (get_tensor_size(descriptor, packing, &element_count, &size) < 0 ||
        (element_count > 0 && !is_compact(descriptor)))
        return fail_null("the result is a strided tensor, which the protocol cannot describe");
    struct tensor *tensor = tensor_new(descriptor, size, dispose);
    tensor->is_allocated_as_uint1 = is_uint1(descriptor->dtype) && packing != PACKS_ALL;
    if (is_cpu(descriptor->device)) { /* elsewhere, `data` may be a handle and not an address */
        tensor->descriptor.data = get_tensor_data(descriptor);
        tensor->descriptor.byte_offset = 0;
    }
    return tensor;
}
