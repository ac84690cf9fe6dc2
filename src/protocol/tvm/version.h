/* What differs between the versions of the session protocol. */
#pragma once

#include "protocol/tvm/value.h"

struct protocol_version {
    const char *name;
    bool names_attributes; /* GetAttr takes a name, not a number, and "exist" returns a Boolean */
    bool always_packs;     /* every client of this version packs uint1 */
};

/* The versions from the oldest to the newest, and then nullptr. */
const struct protocol_version *get_protocol_version(size_t index);
/* Both return nullptr for an unsupported version. */
const struct protocol_version *find_protocol_version(struct span name);
/* From the body of an InitServer. *size becomes the number of bytes that the version takes. */
const struct protocol_version *parse_protocol_version(struct span body, size_t *size);
/* Fails with a message that names the supported versions. */
int reject_protocol_version(const char *name);

/* Device attributes have numbers up to TVM 0.27, and names after. nullptr or -1 if unknown. */
const char *get_attribute_name(int64_t number);
int get_attribute_number(const char *name);
