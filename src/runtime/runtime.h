/* The operations that a session needs from a runtime. The session manages CPU memory itself. */
#pragma once

#include "runtime/object.h"

enum device_operation {
    DEVICE_SELECT,
    STREAM_CREATE,
    STREAM_FREE,
    STREAM_SELECT,
    STREAM_CURRENT,
    STREAM_SYNC,
};

/* TVM changed its C interface and its module format in 0.21, and again in 0.22. */
enum generation { GENERATION_CURRENT, GENERATION_OLD, GENERATIONS };

struct image;

struct runtime {
    /* A global function, or nullptr. */
    struct function *(*find_function)(const char *name);
    /* Takes ownership of `image`, which is nullptr for a file that is not object code. */
    struct module *(*load_module)(struct image *image, const char *path);
    /* On a device other than the CPU. A nullptr `scope` means linear memory of `size` bytes. */
    struct tensor *(*allocate_tensor)(const DLTensor *descriptor, size_t size, const char *scope);
    /* Synchronous. The tensors have equal sizes, and at least one is not on the CPU. */
    int (*copy_tensor)(const DLTensor *source, const DLTensor *target);
    /* Leaves *result None for an unknown name. "exist" gives an integer or a Boolean. */
    int (*get_attribute)(DLDevice device, const char *name, struct value *result);
    /* *stream is an input or an output, depending on `operation`. nullptr is the default stream. */
    int (*control_device)(enum device_operation operation, DLDevice device, void **stream);
    enum packing packing; /* of the tensors that the runtime's functions create */
    /* Optional: loads the libraries that are otherwise loaded on first use. */
    void (*open_back_ends)();
};
