/* Runs kernels on a leased device, without TVM on this machine. See rpcstack_session(3). */
#ifndef RPCSTACK_SESSION_H
#define RPCSTACK_SESSION_H

#include <dlpack/dlpack.h>
#include <rpcstack/error.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One thread at a time may use a session and its objects. */
typedef struct rpcstack_session rpcstack_session;
/* A module, function, tensor or other object on the device. */
typedef struct rpcstack_object rpcstack_object;

typedef struct {
    const char *host; /* of the tracker */
    int port;
    const char *key;
    int is_server;          /* `host` and `port` are those of a server, and no tracker is used */
    int priority;           /* added to that of TVM's clients */
    double timeout;         /* the seconds to wait for a busy device, or 0 for no limit */
    double session_timeout; /* the seconds after which the server ends the session, or 0 */
    /* Optional. Called in a wait, after a signal and ten times a second. Nonzero ends the session.
     */
    int (*is_interrupted)(void *context);
    void *context;
} rpcstack_session_options;

/* The numbers are tvm-ffi's. */
enum {
    RPCSTACK_NONE = 0,
    RPCSTACK_INTEGER = 1,
    RPCSTACK_BOOLEAN = 2, /* in `integer` */
    RPCSTACK_REAL = 3,
    RPCSTACK_POINTER = 4, /* an address on the device, in `integer` */
    RPCSTACK_DTYPE = 5,
    RPCSTACK_DEVICE = 6,
    RPCSTACK_STRING = 8,
    RPCSTACK_BYTES = 9,
    RPCSTACK_OBJECT = 64, /* this and the following types are in `object` */
    RPCSTACK_FUNCTION = 68,
    RPCSTACK_TENSOR = 70,
    RPCSTACK_MODULE = 73
};

typedef struct {
    const void *data;
    size_t size;
} rpcstack_bytes;

typedef struct {
    int32_t type;
    union {
        int64_t integer;
        double real;
        DLDataType dtype;
        DLDevice device;
        const char *string;
        rpcstack_bytes bytes;
        rpcstack_object *object;
    };
} rpcstack_value;

typedef struct {
    int sample_count;
    double min_sample_seconds; /* a sample repeats the call for at least this long */
    DLDevice device; /* whose timer is used; if zero, that of the tensors in the arguments */
} rpcstack_benchmark_options;

/* Unless stated otherwise, these return NULL or -1 on failure, and rpcstack_error() has the cause.
 */
RPCSTACK_API rpcstack_session *rpcstack_session_open(const rpcstack_session_options *options);
/* Releases the device, and frees `session`, which may be NULL, and all of its objects. */
RPCSTACK_API void rpcstack_session_close(rpcstack_session *session);

/* `name` is relative to the session's directory. Downloaded bytes last until the next call. */
RPCSTACK_API int rpcstack_session_upload(rpcstack_session *session, const char *name,
                                         const void *data, size_t size);
RPCSTACK_API int rpcstack_session_download(rpcstack_session *session, const char *name,
                                           rpcstack_bytes *contents);
/* Uploads the local .so, .tar or .o at `path`, and loads it. */
RPCSTACK_API rpcstack_object *rpcstack_session_load_module(rpcstack_session *session,
                                                           const char *path);
/* A function of `module`, or a global one if that is NULL. Returns 1, 0 if there is none, or -1. */
RPCSTACK_API int rpcstack_session_find_function(rpcstack_session *session, rpcstack_object *module,
                                                const char *name, rpcstack_object **function);

/* `result` may be NULL. A string or bytes in it last until the next call on the session. */
RPCSTACK_API int rpcstack_function_call(rpcstack_object *function, const rpcstack_value *arguments,
                                        int count, rpcstack_value *result);
/* Times calls on the device. Fills `samples` with the mean seconds of a call in each sample. */
RPCSTACK_API int rpcstack_function_benchmark(rpcstack_object *function,
                                             const rpcstack_value *arguments, int count,
                                             const rpcstack_benchmark_options *options,
                                             double *samples);

/* A compact copy of `source` on `device`. If source->data is NULL, it is uninitialized. */
RPCSTACK_API rpcstack_object *
rpcstack_session_create_tensor(rpcstack_session *session, const DLTensor *source, DLDevice device);
/* The tensor's shape, type and device. `data` is NULL. */
RPCSTACK_API const DLTensor *rpcstack_tensor_get_descriptor(const rpcstack_object *tensor);
/* `array` is in this process's memory, with the tensor's shape and type, and any strides. */
RPCSTACK_API int rpcstack_tensor_write(rpcstack_object *tensor, const DLTensor *array);
RPCSTACK_API int rpcstack_tensor_read(rpcstack_object *tensor, const DLTensor *array);

/* Frees an object, which may be NULL, before its session is closed. It does not block. */
RPCSTACK_API void rpcstack_object_release(rpcstack_object *object);

#ifdef __cplusplus
}
#endif
#endif
