/* Encodes, decodes and frees each type of field. */
#include "vars/protocol/codec.h"

#include "base/error.h"

#include <msgpack.h>

struct struct_list {
    char *items;
    size_t count;
};

struct encoder {
    msgpack_packer packer;
    struct buffer *output;
    bool has_failed;
};

/* The member has a list type of its own, so it is copied to respect strict aliasing. */
static struct struct_list load_struct_list(const void *member)
{
    struct struct_list list;
    memcpy(&list, member, sizeof list);
    return list;
}

static int append_bytes(void *context, const char *data, size_t size)
{
    struct encoder *encoder = context;
    encoder->has_failed |= buffer_try_append(encoder->output, data, size) < 0;
    return 0;
}

static bool is_zero(const struct field *field, const void *member)
{
    switch (field->type) {
    case FIELD_BOOLEAN:
        return !*(const bool *)member;
    case FIELD_INTEGER:
        return *(const int64_t *)member == 0;
    case FIELD_OPTIONAL_INTEGER:
        return !((const struct optional_integer *)member)->is_set;
    case FIELD_REAL:
        return *(const double *)member == 0;
    case FIELD_STRING:
    case FIELD_STRUCT:
        return !*(void *const *)member;
    case FIELD_ENUM:
        return *(const unsigned *)member == 0;
    case FIELD_DTYPE:
        return ((const DLDataType *)member)->bits == 0;
    case FIELD_SHAPE:
        return ((const struct shape *)member)->dimension_count == 0;
    case FIELD_INTEGER_LIST:
        return ((const struct integer_list *)member)->count == 0;
    case FIELD_OFFSETS:
        return ((const struct sequence_offsets *)member)->level_count == 0;
    case FIELD_STRUCT_LIST:
        return load_struct_list(member).count == 0;
    }
    unreachable();
}

static void encode_string(msgpack_packer *packer, const char *text)
{
    msgpack_pack_str_with_body(packer, text, strlen(text));
}

static void encode_integers(msgpack_packer *packer, const int64_t *items, size_t count)
{
    msgpack_pack_array(packer, count);
    for (size_t i = 0; i < count; i++)
        msgpack_pack_int64(packer, items[i]);
}

static void encode_struct(msgpack_packer *packer, const struct schema *schema, const char *value);

static void encode_field(msgpack_packer *packer, const struct field *field, const void *member)
{
    const DLDataType *dtype = member;
    const struct shape *shape = member;
    const struct integer_list *integers = member;
    const struct sequence_offsets *offsets = member;
    switch (field->type) {
    case FIELD_BOOLEAN:
        (*(const bool *)member ? msgpack_pack_true : msgpack_pack_false)(packer);
        break;
    case FIELD_INTEGER:
        msgpack_pack_int64(packer, *(const int64_t *)member);
        break;
    case FIELD_OPTIONAL_INTEGER:
        msgpack_pack_int64(packer, ((const struct optional_integer *)member)->value);
        break;
    case FIELD_REAL:
        msgpack_pack_double(packer, *(const double *)member);
        break;
    case FIELD_STRING:
        encode_string(packer, *(const char *const *)member);
        break;
    case FIELD_ENUM:
        encode_string(packer, field->names[*(const unsigned *)member]);
        break;
    case FIELD_DTYPE:
        encode_integers(packer, (int64_t[]){dtype->code, dtype->bits}, 2);
        break;
    case FIELD_SHAPE:
        encode_integers(packer, shape->extents, shape->dimension_count);
        break;
    case FIELD_INTEGER_LIST:
        encode_integers(packer, integers->items, integers->count);
        break;
    case FIELD_OFFSETS:
        msgpack_pack_array(packer, offsets->level_count);
        for (size_t i = 0; i < offsets->level_count; i++)
            encode_integers(packer, offsets->levels[i].items, offsets->levels[i].count);
        break;
    case FIELD_STRUCT:
        encode_struct(packer, field->schema, *(void *const *)member);
        break;
    case FIELD_STRUCT_LIST:
        struct struct_list list = load_struct_list(member);
        msgpack_pack_array(packer, list.count);
        for (size_t i = 0; i < list.count; i++)
            encode_struct(packer, field->schema, list.items + i * field->schema->struct_size);
        break;
    }
}

static bool is_encoded(const struct field *field, const char *value)
{
    return field->presence != FIELD_OMITTED_IF_ZERO || !is_zero(field, value + field->offset);
}

static void encode_struct(msgpack_packer *packer, const struct schema *schema, const char *value)
{
    const struct field *end = schema->fields + schema->field_count;
    size_t key_count = 0;
    for (const struct field *field = schema->fields; field < end; field++)
        key_count += is_encoded(field, value);
    msgpack_pack_map(packer, key_count);
    for (const struct field *field = schema->fields; field < end; field++)
        if (is_encoded(field, value)) {
            encode_string(packer, field->key);
            encode_field(packer, field, value + field->offset);
        }
}

int codec_encode(const struct schema *schema, const void *value, struct buffer *output)
{
    size_t start = buffer_size(output);
    uint32_t size = 0;
    struct encoder encoder = {.output = output};
    msgpack_packer_init(&encoder.packer, &encoder, append_bytes);
    append_bytes(&encoder, (const char *)&size, sizeof size);
    encode_struct(&encoder.packer, schema, value);
    if (encoder.has_failed)
        return fail_out_of_memory();
    size = (uint32_t)(buffer_size(output) - start - sizeof size);
    memcpy(buffer_data(output) + start, &size, sizeof size);
    return 0;
}

static int check_type(bool is_valid, const struct field *field, const char *expected)
{
    return is_valid ? 0 : fail("field '%s' must be %s", field->key, expected);
}

static int decode_integers(const struct field *field, const json_t *array, int64_t *items,
                           size_t capacity)
{
    bool is_valid = json_is_array(array);
    if (json_array_size(array) > capacity)
        return fail("field '%s' has more than %zu items", field->key, capacity);
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        is_valid &= json_is_integer(item);
        items[i] = json_integer_value(item);
    }
    return check_type(is_valid, field, "an array of integers");
}

static int decode_integer_list(const struct field *field, const json_t *array,
                               struct integer_list *list)
{
    size_t count = json_array_size(array);
    if (count > 0 && !(list->items = calloc(count, sizeof *list->items)))
        return fail_out_of_memory();
    list->count = count;
    return decode_integers(field, array, list->items, count);
}

static int decode_enum(const struct field *field, const char *name, unsigned *value)
{
    for (unsigned i = 0; name && field->names[i]; i++)
        if (string_equal(name, field->names[i])) {
            *value = i;
            return 0;
        }
    return fail("field '%s' has the unsupported value '%.64s'", field->key, name ? name : "");
}

static int decode_dtype(const struct field *field, const json_t *array, DLDataType *dtype)
{
    int64_t items[2] = {-1, -1};
    if (decode_integers(field, array, items, COUNT(items)) < 0)
        return -1;
    *dtype = (DLDataType){(uint8_t)items[0], (uint8_t)items[1], 1};
    return check_type(dtype->code == items[0] && dtype->bits == items[1], field,
                      "a DLPack type code and a bit count");
}

static int decode_offsets(const struct field *field, const json_t *array,
                          struct sequence_offsets *offsets)
{
    if (!json_is_array(array) || json_array_size(array) > VARS_LEVELS_MAX)
        return fail("field '%s' must have at most %d levels", field->key, VARS_LEVELS_MAX);
    offsets->level_count = json_array_size(array);
    for (size_t i = 0; i < offsets->level_count; i++)
        if (decode_integer_list(field, json_array_get(array, i), &offsets->levels[i]) < 0)
            return -1;
    return 0;
}

static int decode_struct_list(const struct field *field, const json_t *array, void *member)
{
    size_t item_size = field->schema->struct_size;
    struct struct_list list = {.count = json_array_size(array)};
    if (list.count > 0 && !(list.items = calloc(list.count, item_size)))
        return fail_out_of_memory();
    memcpy(member, &list, sizeof list);
    for (size_t i = 0; i < list.count; i++)
        if (codec_decode(field->schema, json_array_get(array, i), list.items + i * item_size) < 0)
            return -1;
    return check_type(json_is_array(array), field, "an array");
}

static int decode_field(const struct field *field, const json_t *json, void *member)
{
    switch (field->type) {
    case FIELD_BOOLEAN:
        *(bool *)member = json_is_true(json);
        return check_type(json_is_boolean(json), field, "a boolean");
    case FIELD_INTEGER:
        *(int64_t *)member = json_integer_value(json);
        return check_type(json_is_integer(json), field, "an integer");
    case FIELD_OPTIONAL_INTEGER:
        *(struct optional_integer *)member =
            (struct optional_integer){true, json_integer_value(json)};
        return check_type(json_is_integer(json), field, "an integer");
    case FIELD_REAL:
        *(double *)member = json_number_value(json);
        return check_type(json_is_number(json), field, "a number");
    case FIELD_STRING:
        if (check_type(json_is_string(json), field, "a string") < 0)
            return -1;
        return (*(char **)member = strdup(json_string_value(json))) ? 0 : fail_out_of_memory();
    case FIELD_ENUM:
        return decode_enum(field, json_string_value(json), member);
    case FIELD_DTYPE:
        return decode_dtype(field, json, member);
    case FIELD_SHAPE:
        struct shape *shape = member;
        shape->dimension_count = MIN(json_array_size(json), COUNT(shape->extents));
        return decode_integers(field, json, shape->extents, COUNT(shape->extents));
    case FIELD_INTEGER_LIST:
        return decode_integer_list(field, json, member);
    case FIELD_OFFSETS:
        return decode_offsets(field, json, member);
    case FIELD_STRUCT:
        void *nested = *(void **)member = calloc(1, field->schema->struct_size);
        return nested ? codec_decode(field->schema, json, nested) : fail_out_of_memory();
    case FIELD_STRUCT_LIST:
        return decode_struct_list(field, json, member);
    }
    unreachable();
}

int codec_decode(const struct schema *schema, const json_t *map, void *value)
{
    if (!json_is_object(map))
        return fail("a structured field must be a map");
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        const json_t *json = json_object_get(map, field->key);
        bool is_absent = !json || json_is_null(json);
        if (is_absent && field->presence == FIELD_REQUIRED)
            return fail("field '%s' is missing", field->key);
        if (!is_absent && decode_field(field, json, (char *)value + field->offset) < 0)
            return -1;
    }
    return 0;
}

void sequence_offsets_clear(struct sequence_offsets *offsets)
{
    for (size_t i = 0; i < offsets->level_count; i++)
        free(offsets->levels[i].items);
    *offsets = (struct sequence_offsets){};
}

static void free_field(const struct field *field, void *member)
{
    switch (field->type) {
    case FIELD_STRING:
        free(*(void **)member);
        break;
    case FIELD_INTEGER_LIST:
        free(((struct integer_list *)member)->items);
        break;
    case FIELD_OFFSETS:
        sequence_offsets_clear(member);
        break;
    case FIELD_STRUCT:
        if (*(void **)member)
            codec_clear(field->schema, *(void **)member);
        free(*(void **)member);
        break;
    case FIELD_STRUCT_LIST:
        struct struct_list list = load_struct_list(member);
        for (size_t i = 0; i < list.count; i++)
            codec_clear(field->schema, list.items + i * field->schema->struct_size);
        free(list.items);
        break;
    default:
        break;
    }
}

void codec_clear(const struct schema *schema, void *value)
{
    for (size_t i = 0; i < schema->field_count; i++)
        free_field(&schema->fields[i], (char *)value + schema->fields[i].offset);
    memset(value, 0, schema->struct_size);
}
