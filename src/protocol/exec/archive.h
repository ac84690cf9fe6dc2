/*
 * Files in transit: one root entry for each path of a list that both sides have. Roots have no
 * names, and other names have one component, so the sender cannot choose where an entry lands.
 * A chunk holds complete records.
 */
#pragma once

#include "protocol/exec/messages.h"

/* Each level takes a descriptor on both sides. */
enum { ARCHIVE_DEPTH_MAX = 200 };

enum record_kind : uint16_t {
    RECORD_DIRECTORY, /* its entries follow, and then RECORD_END */
    RECORD_FILE,      /* RECORD_DATA follows, and then RECORD_END or RECORD_ERROR */
    RECORD_LINK,      /* the data is the target */
    RECORD_DATA,
    RECORD_END,
    RECORD_ERROR, /* the data is a message. It stands for an entry, or abandons the current file */
};

/* The name and the data follow. Neither is NUL-terminated. */
struct record_header {
    enum record_kind kind;
    uint16_t mode; /* the permission bits */
    uint32_t name_size, data_size;
    uint32_t modification_nanoseconds;
    int64_t modification_seconds;
};
