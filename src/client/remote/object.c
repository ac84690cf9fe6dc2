/* Tracks a session's objects, and releases them on the device. */
#include "client/remote/object.h"

#include "base/error.h"

#include <pthread.h>
#include <utlist.h>

static pid_t current_pid; /* getpid() would add a fifth to a small call */

static void update_current_pid()
{
    current_pid = getpid();
}

static void register_fork_handler()
{
    if (pthread_atfork(nullptr, nullptr, update_current_pid) == 0)
        update_current_pid();
}

int track_forks()
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    return current_pid ? 0 : fail_out_of_memory();
}

int check_session(const rpcstack_session *session)
{
    if (!session)
        return fail("the session is NULL");
    if (session->owner_pid != current_pid)
        return fail("the session belongs to the parent process %d", session->owner_pid);
    return 0;
}

int check_object(const rpcstack_object *object, enum type type)
{
    if (!object || object->type != type)
        return fail("the object is not a %s", type == TYPE_TENSOR     ? "tensor"
                                              : type == TYPE_FUNCTION ? "function"
                                                                      : "module");
    return check_session(object->session);
}

rpcstack_object *create_object(rpcstack_session *session, enum type type, uint64_t handle,
                               const struct remote_tensor *tensor)
{
    size_t shape_size = tensor ? (size_t)tensor->descriptor.ndim * sizeof(int64_t) : 0;
    rpcstack_object *object = malloc(sizeof *object + shape_size);
    if (!object) {
        set_error_with_code(ERROR_OUT_OF_MEMORY, "out of memory");
        return nullptr;
    }
    *object = (rpcstack_object){session, type, 1, handle};
    if (tensor) {
        object->tensor = *tensor;
        object->tensor.descriptor.shape = (int64_t *)(object + 1);
    }
    if (shape_size > 0)
        memcpy(object + 1, tensor->descriptor.shape, shape_size);
    DL_APPEND(session->objects, object);
    return object;
}

void destroy_object(rpcstack_object *object)
{
    DL_DELETE(object->session->objects, object);
    free(object->name);
    free(object);
}

void rpcstack_object_release(rpcstack_object *object)
{
    while (object && --object->reference_count == 0) {
        struct session_client *client = &object->session->client;
        const struct remote_tensor *tensor = &object->tensor;
        /* An ended session has nothing to free, and the error that ended it must be kept. */
        bool is_open = client->transport.fd >= 0;
        if (is_open && object->handle)
            session_client_defer_free(client, CODE_FREE_HANDLE, &HANDLE_VALUE(object->handle), 1);
        else if (is_open && tensor->handle)
            session_client_defer_free(
                client, CODE_FREE_DATA,
                VALUE_LIST(DEVICE_VALUE(tensor->descriptor.device), HANDLE_VALUE(tensor->handle)));
        rpcstack_object *module = object->module;
        destroy_object(object);
        object = module;
    }
}
