/* A client's tensor descriptor, resolved to the memory that its handle refers to. */
#pragma once

#include "session/state.h"

/* What a TYPE_DESCRIPTOR argument from the client points to. Valid until the request ends. */
struct tensor_view {
    DLTensor descriptor;  /* with the address of the memory */
    struct tensor *owner; /* nullptr if the handle was 0 */
    size_t offset;        /* into the owner */
    size_t element_count, byte_count;
    const struct tensor_view *next;
};

static inline struct tensor_view *get_tensor_view(const struct value *value)
{
    return (struct tensor_view *)value->descriptor;
}

/* Checks the handle, the device and the offset, but not the extent. */
struct tensor_view *resolve_tensor(struct session *session, const struct remote_tensor *remote);
/* Fails unless `size` bytes at the view's offset are within its owner. */
int check_extent(const struct tensor_view *view, uint64_t size);
/* The bytes that cover every element in the client's packing, and no other tensor's. */
size_t get_tensor_extent(const struct session *session, const DLTensor *descriptor);
/* Fails if that extent depends on whether the client packs uint1, and this is not yet known. */
int check_packing_known(const struct session *session, const DLTensor *descriptor);
/* The size of a transfer is the only evidence of whether a client packs uint1. */
void detect_packing(struct session *session, const struct tensor_view *view, uint64_t size);
