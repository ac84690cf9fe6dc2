/* Resolves and bounds-checks the tensors in a request. */
#include "session/tensor_view.h"

#include "base/error.h"

static int attach_memory(struct tensor_view *view, struct tensor *owner)
{
    DLTensor *descriptor = &view->descriptor;
    const DLTensor *memory = &owner->descriptor;
    if (memcmp(&descriptor->device, &memory->device, sizeof(DLDevice)) != 0)
        return fail("a tensor's memory is on another device (%d:%d) than its descriptor (%d:%d)",
                    (int)memory->device.device_type, memory->device.device_id,
                    (int)descriptor->device.device_type, descriptor->device.device_id);
    if (descriptor->byte_offset > owner->size)
        return fail("offset %ju is outside a tensor of %zu bytes",
                    (uintmax_t)descriptor->byte_offset, owner->size);
    view->owner = owner;
    view->offset = (size_t)descriptor->byte_offset;
    descriptor->data = memory->data;
    descriptor->byte_offset += memory->byte_offset;
    return 0;
}

struct tensor_view *resolve_tensor(struct session *session, const struct remote_tensor *remote)
{
    struct tensor_view *view = packet_reader_allocate(&session->connection.reader, sizeof *view);
    if (!view)
        return nullptr;
    *view = (struct tensor_view){remote->descriptor, .next = session->views};
    if (get_tensor_size(&view->descriptor, session->packing, &view->element_count,
                        &view->byte_count) < 0)
        return nullptr;
    if (remote->handle) {
        struct tensor *owner = handle_get(&session->handles, remote->handle, TYPE_TENSOR);
        if (!owner || attach_memory(view, owner) < 0)
            return nullptr;
    } else {
        view->descriptor.byte_offset = 0;
    }
    session->views = view;
    return view;
}

int check_extent(const struct tensor_view *view, uint64_t size)
{
    size_t owner_size = view->owner ? view->owner->size : 0;
    if (size > owner_size - view->offset)
        return fail("%ju bytes at offset %zu are outside a tensor of %zu bytes", (uintmax_t)size,
                    view->offset, owner_size);
    return 0;
}

static const struct tensor_view *find_view(const struct session *session,
                                           const DLTensor *descriptor)
{
    const struct tensor_view *view = session->views;
    while (view && &view->descriptor != descriptor)
        view = view->next;
    return view;
}

/* One byte is allocated for each element, and a client that packs them never reads the excess. */
static bool is_complete_uint1(const struct tensor_view *view)
{
    const struct tensor *owner = view->owner;
    return owner && owner->is_allocated_as_uint1 && is_uint1(view->descriptor.dtype) &&
           view->offset == 0 && owner->size == view->element_count;
}

size_t get_tensor_extent(const struct session *session, const DLTensor *descriptor)
{
    const struct tensor_view *view = find_view(session, descriptor);
    if (view)
        return is_complete_uint1(view) ? view->element_count : view->byte_count;
    size_t element_count, byte_count = 0;
    get_tensor_size(descriptor, session->runtime->packing, &element_count, &byte_count);
    return byte_count;
}

static bool depends_on_packing(const struct session *session, const struct tensor_view *view)
{
    return session->dialect == DIALECT_FFI && is_uint1(view->descriptor.dtype) &&
           view->element_count > 1;
}

int check_packing_known(const struct session *session, const DLTensor *descriptor)
{
    const struct tensor_view *view = find_view(session, descriptor);
    if (!view || session->is_packing_known || !depends_on_packing(session, view) ||
        is_complete_uint1(view))
        return 0;
    if (check_extent(view, view->element_count) < 0) /* only packed elements fit */
        return 0;
    return fail("a view of %zu uint1 elements is ambiguous: some releases of TVM pack them into "
                "bits and others use a byte for each; send or fetch any uint1 tensor first, which "
                "shows this client's packing",
                view->element_count);
}

void detect_packing(struct session *session, const struct tensor_view *view, uint64_t size)
{
    size_t count = view->element_count;
    if (!depends_on_packing(session, view) || (size != count && size != howmany(count, 8)))
        return;
    session->packing = size == count ? PACKS_ALL_BUT_UINT1 : PACKS_ALL;
    session->is_packing_known = true;
}
