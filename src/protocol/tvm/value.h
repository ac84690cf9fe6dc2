/*
 * The one value type. Its layout and type codes are those of TVM's FFI, so a decoded request is
 * passed to a compiled kernel without conversion.
 */
#pragma once

#include "base/util.h"

#include <dlpack/dlpack.h>

enum type {
    TYPE_NONE = 0,
    TYPE_INT = 1,
    TYPE_BOOL = 2,
    TYPE_FLOAT = 3,
    TYPE_POINTER = 4,
    TYPE_DTYPE = 5,
    TYPE_DEVICE = 6,
    TYPE_DESCRIPTOR = 7, /* these three are borrowed pointers */
    TYPE_TEXT = 8,
    TYPE_SPAN = 9,
    TYPE_SMALL_STRING = 11, /* only TVM produces these two */
    TYPE_SMALL_BYTES = 12,
    TYPE_OBJECT = 64, /* from here on: a handle on the wire, a counted reference in a runtime */
    TYPE_STRING = 65,
    TYPE_BYTES = 66,
    TYPE_FUNCTION = 68,
    TYPE_TENSOR = 70,
    TYPE_MODULE = 73,
};

struct span {
    const char *data;
    size_t size;
};

/* A tensor as the wire describes it. `handle` replaces descriptor.data, and always has 64 bits. */
struct remote_tensor {
    DLTensor descriptor;
    uint64_t handle;
};

struct value {
    int32_t type;
    uint32_t small_size;
    union {
        int64_t integer;
        double real;
        void *pointer;
        DLDataType dtype;
        DLDevice device;
        DLTensor *descriptor;
        struct remote_tensor *remote_tensor; /* TYPE_DESCRIPTOR, when encoding or decoding */
        const char *text;
        struct span *span;
        char small[8];
        /* runtime/object.h defines these. */
        struct object *object;
        struct blob *blob;
        struct function *function;
        struct tensor *tensor;
        struct module *module;
    };
};

#define INT_VALUE(x) ((struct value){TYPE_INT, .integer = (x)})
#define BOOL_VALUE(x) ((struct value){TYPE_BOOL, .integer = (x)})
#define FLOAT_VALUE(x) ((struct value){TYPE_FLOAT, .real = (x)})
#define POINTER_VALUE(x) ((struct value){TYPE_POINTER, .pointer = (x)})
/* A handle has 64 bits, also where a pointer has 32. */
#define HANDLE_VALUE(x) ((struct value){TYPE_POINTER, .integer = (int64_t)(x)})
#define DEVICE_VALUE(x) ((struct value){TYPE_DEVICE, .device = (x)})
#define DESCRIPTOR_VALUE(x) ((struct value){TYPE_DESCRIPTOR, .descriptor = (DLTensor *)(x)})
#define TEXT_VALUE(x) ((struct value){TYPE_TEXT, .text = (x)})
/* Expands to two arguments: an array of the values, and its length. */
#define VALUE_LIST(...) (struct value[]){__VA_ARGS__}, (int)COUNT(((struct value[]){__VA_ARGS__}))

/* TVM up to 0.20 has other type codes, on the wire and in compiled kernels. */
enum { LEGACY_NONE = 4, LEGACY_STRING = 11 };

/* Both return -1 for a type that the other numbering lacks. */
int get_legacy_tag(int type);
int get_type_from_legacy_tag(int tag);

/*
 * Checks arguments against a signature with one letter for each: i an integer or Boolean, n a
 * number, s a string, b bytes, t a tensor, d a device, y a data type, p a pointer, m a module,
 * '.' any type. A capital also accepts None. Letters after '|' are optional; '*' repeats the last.
 */
int check_arguments(const char *function_name, const char *signature, const struct value *args,
                    int count);

/* Which elements narrower than a byte are bit-packed. It depends on the release of TVM. */
enum packing {
    PACKS_ALL,
    PACKS_ALL_BUT_UINT1, /* from 0.21, while bool was uint1 and for some releases after */
    PACKS_NOTHING,       /* up to 0.20 */
};

/* The element count includes lanes. Fails for a negative or overflowing shape. */
int get_tensor_size(const DLTensor *descriptor, enum packing packing, size_t *element_count,
                    size_t *byte_count);

static inline bool is_uint1(DLDataType type)
{
    return type.code == kDLUInt && type.bits == 1 && type.lanes == 1;
}

static inline bool is_cpu(DLDevice device)
{
    return device.device_type == kDLCPU;
}

static inline char *get_tensor_data(const DLTensor *descriptor)
{
    return (char *)descriptor->data + descriptor->byte_offset;
}
