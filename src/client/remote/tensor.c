/* Allocates tensors on the device, and copies between them and local arrays. */
#include "base/error.h"
#include "client/remote/object.h"

enum direction { TO_DEVICE, FROM_DEVICE };

/* An array as contiguous blocks, one for each index into its first `outer_dimension_count`. */
struct block_layout {
    const DLTensor *array;
    int outer_dimension_count;
    size_t element_size, block_size;
};

static int get_array_size(const DLTensor *array, size_t *size)
{
    if (array->ndim < 0 || array->ndim > TENSOR_DIMENSIONS_MAX)
        return fail("an array's %d dimensions are outside the limit of %d", array->ndim,
                    TENSOR_DIMENSIONS_MAX);
    if (array->dtype.bits == 0 || array->dtype.lanes == 0)
        return fail("an array's dtype has 0 bits or 0 lanes");
    return get_tensor_size(array, PACKS_ALL, &(size_t){0}, size);
}

static struct block_layout get_block_layout(const DLTensor *array)
{
    int count = array->strides ? array->ndim : 0;
    int64_t block_length = 1;
    while (count > 0 && (array->shape[count - 1] == 1 || array->strides[count - 1] == block_length))
        block_length *= array->shape[--count];
    size_t element_size = (size_t)array->dtype.bits * array->dtype.lanes / 8;
    return (struct block_layout){array, count, element_size, (size_t)block_length * element_size};
}

/* Copies in row-major order between the array and `compact`, which has `size` bytes. */
static void copy_blocks(const struct block_layout *layout, char *compact, size_t size,
                        enum direction direction)
{
    const DLTensor *array = layout->array;
    int64_t indices[TENSOR_DIMENSIONS_MAX] = {}, offset = 0;
    for (char *end = compact + size; compact < end; compact += layout->block_size) {
        char *block = get_tensor_data(array) + offset * (int64_t)layout->element_size;
        if (direction == TO_DEVICE)
            memcpy(compact, block, layout->block_size);
        else
            memcpy(block, compact, layout->block_size);
        for (int i = layout->outer_dimension_count - 1; i >= 0; i--) {
            offset += array->strides[i];
            if (++indices[i] < array->shape[i])
                break;
            offset -= array->strides[i] * array->shape[i];
            indices[i] = 0;
        }
    }
}

static int check_array(const DLTensor *array, const DLTensor *tensor)
{
    DLDeviceType device_type = array->device.device_type;
    if (device_type != kDLCPU && device_type != kDLCUDAHost && device_type != kDLROCMHost)
        return fail("the array is on device type %d; copy it to the CPU first", (int)device_type);
    if (memcmp(&array->dtype, &tensor->dtype, sizeof(DLDataType)) != 0)
        return fail("the array's dtype differs from the tensor's");
    if (array->ndim != tensor->ndim)
        return fail("the array has %d dimensions, but the tensor has %d", array->ndim,
                    tensor->ndim);
    for (int i = 0; i < array->ndim; i++)
        if (array->shape[i] != tensor->shape[i])
            return fail("dimension %d has size %jd in the array, but %jd in the tensor", i,
                        (intmax_t)array->shape[i], (intmax_t)tensor->shape[i]);
    return 0;
}

static int transfer_bytes(rpcstack_object *tensor, char *data, size_t size,
                          enum direction direction)
{
    struct session_client *client = &tensor->session->client;
    return direction == TO_DEVICE
               ? session_client_write_tensor(client, &tensor->tensor, (struct span){data, size})
               : session_client_read_tensor(client, &tensor->tensor, data, size);
}

static int transfer_array(rpcstack_object *tensor, const DLTensor *array, enum direction direction)
{
    size_t size;
    if (check_object(tensor, TYPE_TENSOR) < 0 ||
        check_array(array, &tensor->tensor.descriptor) < 0 || get_array_size(array, &size) < 0)
        return -1;
    if (size == 0)
        return 0;
    if (!array->data)
        return fail("the array's data is NULL");
    struct block_layout layout = get_block_layout(array);
    if (layout.outer_dimension_count == 0)
        return transfer_bytes(tensor, get_tensor_data(array), size, direction);

    if (array->dtype.bits * array->dtype.lanes % 8 != 0)
        return fail("an array of elements that are not whole bytes must be contiguous");
    AUTO_FREE char *compact = malloc(size);
    if (!compact)
        return fail_out_of_memory();
    if (direction == TO_DEVICE)
        copy_blocks(&layout, compact, size, direction);
    if (transfer_bytes(tensor, compact, size, direction) < 0)
        return -1;
    if (direction == FROM_DEVICE)
        copy_blocks(&layout, compact, size, direction);
    return 0;
}

int rpcstack_tensor_write(rpcstack_object *tensor, const DLTensor *array)
{
    return transfer_array(tensor, array, TO_DEVICE);
}

int rpcstack_tensor_read(rpcstack_object *tensor, const DLTensor *array)
{
    return transfer_array(tensor, array, FROM_DEVICE);
}

rpcstack_object *rpcstack_session_create_tensor(rpcstack_session *session, const DLTensor *source,
                                                DLDevice device)
{
    if (check_session(session) < 0 || get_array_size(source, &(size_t){0}) < 0)
        return nullptr;
    struct remote_tensor remote = {{nullptr, device, source->ndim, source->dtype, source->shape}};
    rpcstack_object *tensor = create_object(session, TYPE_TENSOR, 0, &remote);
    if (tensor && session_client_allocate_tensor(&session->client, &tensor->tensor) == 0 &&
        (!source->data || rpcstack_tensor_write(tensor, source) == 0))
        return tensor;
    rpcstack_object_release(tensor);
    return nullptr;
}

const DLTensor *rpcstack_tensor_get_descriptor(const rpcstack_object *tensor)
{
    return check_object(tensor, TYPE_TENSOR) < 0 ? nullptr : &tensor->tensor.descriptor;
}
