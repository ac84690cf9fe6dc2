/* Resolves the handles in arguments, and issues handles for results. */
#include "session/values.h"

#include "base/error.h"
#include "runtime/installed/ffi.h"
#include "session/tensor_view.h"

/* DLPack requires strides since 1.2, and tvm-ffi's TensorView reads them without a check. */
static int add_strides(struct session *session, DLTensor *descriptor)
{
    descriptor->strides = packet_reader_allocate(&session->connection.reader,
                                                 (size_t)descriptor->ndim * sizeof(int64_t));
    if (!descriptor->strides)
        return -1;
    uint64_t stride = 1;
    for (int i = descriptor->ndim - 1; i >= 0; i--) {
        descriptor->strides[i] = (int64_t)stride;
        stride *= (uint64_t)descriptor->shape[i];
    }
    return 0;
}

static int resolve_value(struct session *session, enum argument_mode mode, struct value *value)
{
    session->supports_bool |= value->type == TYPE_BOOL;
    if (value->type >= TYPE_OBJECT)
        return return_object(
            value, handle_get(&session->handles, (uint64_t)value->integer, (enum type)value->type));
    if (value->type != TYPE_DESCRIPTOR)
        return 0;
    struct tensor_view *view = resolve_tensor(session, value->remote_tensor);
    if (!view || (session->dialect == DIALECT_FFI && add_strides(session, &view->descriptor) < 0))
        return -1;
    *value = DESCRIPTOR_VALUE(view);
    return mode == ARGUMENTS_UNALLOCATED_TENSORS ? 0 : check_extent(view, view->byte_count);
}

int read_arguments(struct session *session, enum argument_mode mode, struct sequence *args)
{
    if (decode_sequence(&session->connection.reader, session->dialect,
                        mode == ARGUMENTS_LAST_STREAMED, args) < 0)
        return -1;
    for (int i = 0; i < args->count; i++)
        if (resolve_value(session, mode, &args->values[i]) < 0)
            return -1;
    return 0;
}

int call_with_arguments(struct function *function, const struct sequence *args,
                        struct value *result)
{
    if (!function->object.takes_tensor_objects)
        return function_call(function, args->values, args->count, result);
    struct value values[args->count + 1];
    int count = 0, status = 0;
    for (; count < args->count && status == 0; count++) {
        const struct value *argument = &args->values[count];
        values[count] = *argument;
        if (argument->type == TYPE_DESCRIPTOR)
            status =
                return_object(&values[count], ffi_export_tensor(argument->descriptor,
                                                                get_tensor_view(argument)->owner));
    }
    if (status == 0)
        status = function_call(function, values, count, result);
    for (int i = 0; i < count; i++)
        if (args->values[i].type == TYPE_DESCRIPTOR)
            value_clear(&values[i]);
    return status;
}

/* Only the last value may be an object, and then must be a blob. */
static int reply_with_values(struct session *session, struct value *values, int count)
{
    struct value *last = &values[count - 1];
    struct span contents;
    int tail_file = -1;
    if (last->type == TYPE_STRING || last->type == TYPE_BYTES) {
        contents = (struct span){last->blob->data, last->blob->size};
        tail_file = last->blob->file;
        last->span = &contents;
    } else if (last->type >= TYPE_OBJECT || last->type == TYPE_DESCRIPTOR) {
        return fail("a value of type %d cannot be sent", last->type);
    }
    AUTO_PACKET packet;
    packet_begin(&packet, CODE_RETURN);
    if (packet_add_sequence(&packet, session->dialect, values, count) < 0)
        return -1;
    return connection_send_reply(&session->connection, &packet, tail_file);
}

int reply_with_value(struct session *session, struct value value)
{
    return reply_with_values(session, &value, 1);
}

/* The result of a call is preceded by its type code. */
static struct value get_result_type(const struct session *session, int type)
{
    bool is_text = type == TYPE_TEXT || type == TYPE_STRING || type == TYPE_SMALL_STRING;
    bool is_bytes = type == TYPE_SPAN || type == TYPE_BYTES || type == TYPE_SMALL_BYTES;
    if (session->dialect == DIALECT_LEGACY)
        return INT_VALUE(get_legacy_tag(is_text ? TYPE_TEXT : is_bytes ? TYPE_SPAN : type));
    return INT_VALUE(is_text ? TYPE_STRING : is_bytes ? TYPE_BYTES : type);
}

/* The object and its data share one handle, because clients 0.21 to 0.23 free by the data's. */
static int reply_with_tensor(struct session *session, struct tensor *owner,
                             const DLTensor *descriptor)
{
    struct remote_tensor remote = {*descriptor, handle_add(&session->handles, owner)};
    remote.descriptor.byte_offset = 0;
    return reply_with_values(session,
                             VALUE_LIST(get_result_type(session, TYPE_DESCRIPTOR),
                                        DESCRIPTOR_VALUE(&remote), HANDLE_VALUE(remote.handle)));
}

static int reply_with_argument(struct session *session, const DLTensor *descriptor,
                               const struct sequence *args)
{
    for (const struct value *arg = args->values; arg < args->values + args->count; arg++) {
        if (arg->type != TYPE_DESCRIPTOR || arg->descriptor != descriptor)
            continue;
        const struct tensor_view *view = get_tensor_view(arg);
        if (view->owner && view->offset == 0)
            return reply_with_tensor(session, view->owner, descriptor);
    }
    return fail("the function returned a tensor that has no owner");
}

int reply_with_result(struct session *session, struct value result, const struct sequence *args)
{
    if (result.type == TYPE_TENSOR)
        return reply_with_tensor(session, result.tensor, &result.tensor->descriptor);
    if (result.type == TYPE_DESCRIPTOR)
        return reply_with_argument(session, result.descriptor, args);
    if (result.type == TYPE_BOOL && !session->supports_bool)
        result.type = TYPE_INT;
    struct value type = get_result_type(session, result.type);
    if (result.type == TYPE_OBJECT || result.type == TYPE_FUNCTION || result.type == TYPE_MODULE)
        result = HANDLE_VALUE(handle_add(&session->handles, result.object));
    return reply_with_values(session, VALUE_LIST(type, result));
}
