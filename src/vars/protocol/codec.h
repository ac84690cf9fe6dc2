/*
 * Converts between structs and size-prefixed msgpack maps, as a table of fields describes them.
 * Encoding borrows a struct's pointers. Decoding allocates them, and codec_clear() frees them.
 */
#pragma once

#include "base/buffer.h"

#include <dlpack/dlpack.h>
#include <jansson.h>

enum { VARS_DIMENSIONS_MAX = 8, VARS_LEVELS_MAX = 4 };

struct optional_integer {
    bool is_set;
    int64_t value;
};

struct integer_list {
    int64_t *items;
    size_t count;
};

struct shape {
    size_t dimension_count;
    int64_t extents[VARS_DIMENSIONS_MAX];
};

/* Each level divides the next into sequences, and the last divides dimension 0. */
struct sequence_offsets {
    size_t level_count;
    struct integer_list levels[VARS_LEVELS_MAX];
};

enum field_type {
    FIELD_BOOLEAN,          /* bool */
    FIELD_INTEGER,          /* int64_t */
    FIELD_OPTIONAL_INTEGER, /* struct optional_integer */
    FIELD_REAL,             /* double */
    FIELD_STRING,           /* a pointer to char */
    FIELD_ENUM,             /* an enum, encoded as one of `names` */
    FIELD_DTYPE,            /* DLDataType */
    FIELD_SHAPE,            /* struct shape */
    FIELD_INTEGER_LIST,     /* struct integer_list */
    FIELD_OFFSETS,          /* struct sequence_offsets */
    FIELD_STRUCT,           /* a pointer to a struct of `schema` */
    FIELD_STRUCT_LIST,      /* a pointer to structs of `schema`, followed by a size_t count */
};

enum field_presence {
    FIELD_OMITTED_IF_ZERO,
    FIELD_ALWAYS_ENCODED,
    FIELD_REQUIRED, /* always encoded, and decoding fails without it */
};

struct field {
    const char *key;
    size_t offset;
    enum field_type type;
    enum field_presence presence;
    const struct schema *schema;
    const char *const *names; /* terminated by nullptr */
};

struct schema {
    size_t struct_size;
    const struct field *fields;
    size_t field_count;
};

#define DEFINE_SCHEMA(type, fields) {sizeof(type), fields, COUNT(fields)}

/* Appends the frame to `output`. Fails only if memory is exhausted. */
int codec_encode(const struct schema *schema, const void *value, struct buffer *output);
/*
 * Decodes the fields in the schema's order, and stops at the first invalid one. A member whose key
 * is absent keeps its value. `value` must be cleared even after a failure.
 */
int codec_decode(const struct schema *schema, const json_t *map, void *value);
/* Frees what a decoded struct owns, and zeroes it. */
void codec_clear(const struct schema *schema, void *value);

void sequence_offsets_clear(struct sequence_offsets *offsets);
