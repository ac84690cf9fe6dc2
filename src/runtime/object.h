/* Reference-counted objects. They have the same form whichever runtime implements them. */
#pragma once

#include "protocol/tvm/value.h"

/* Kernels assume 64 without checking, and those of TVM 0.8 and 0.9 assume 128. */
enum { TENSOR_ALIGNMENT = 128 };

struct object {
    enum type type;
    int reference_count;
    void (*dispose)(struct object *); /* optional: releases the members, but not the object */
    void *foreign;                    /* the installed runtime's object */
    char *label; /* optional and owned: the name of a function or module in a crash report */
    /* True of a library that links tvm-ffi, and of its functions, which may declare ffi::Tensor. */
    bool takes_tensor_objects;
};

/* A string or bytes. */
struct blob {
    struct object object;
    size_t size;
    int file; /* unless -1, the contents are in this file and `data` is empty */
    char data[];
};

struct function {
    struct object object;
    /* Borrows `args`. *result is None on entry, and the caller owns it afterwards. */
    int (*call)(struct function *, const struct value *args, int count, struct value *result);
    bool is_from_module; /* also true for a time evaluator of a module's function */
};

struct tensor {
    struct object object;
    DLTensor descriptor;
    size_t size;
    bool is_texture;            /* its layout is opaque, so it can be copied only in full */
    bool is_allocated_as_uint1; /* with one byte for each element */
};

struct module {
    struct object object;
    /* Leaves *result None if there is no such function. */
    int (*find)(struct module *, const char *name, bool in_imports, struct value *result);
    int (*import)(struct module *, struct module *child);
};

/* Allocates `size` zeroed bytes that begin with a struct object, which has one reference. */
void *object_new(size_t size, enum type type, void (*dispose)(struct object *));
void *object_retain(void *object);
/* Accepts nullptr. */
void object_release(void *pointer);

static inline void value_clear(struct value *value)
{
    if (value->type >= TYPE_OBJECT)
        object_release(value->object);
    *value = (struct value){};
}

#define AUTO_VALUE __attribute__((cleanup(value_clear))) struct value

/* These set *result and return 0, or fail. A nullptr `object` propagates an earlier error. */
int return_object(struct value *result, void *object);
/* If `data` is nullptr, the caller fills in the contents. */
int return_blob(struct value *result, enum type type, const void *data, size_t size);
int return_text(struct value *result, const char *text);

static inline int function_call(struct function *function, const struct value *args, int count,
                                struct value *result)
{
    return function->call(function, args, count, result);
}

/* Copies the shape. The caller attaches the memory. */
struct tensor *tensor_new(const DLTensor *descriptor, size_t size,
                          void (*dispose)(struct object *));
struct tensor *tensor_allocate_on_cpu(const DLTensor *descriptor, size_t size, size_t alignment);
/* For memory that an installed runtime has allocated. */
struct tensor *tensor_wrap_foreign(const DLTensor *descriptor, enum packing packing,
                                   void (*dispose)(struct object *));
