/* Copies a tensor's bytes between the connection and a device. */
#include "session/transfer.h"

#include "base/error.h"
#include "os/memory.h"

constexpr size_t CHUNK_SIZE = MIB(1);

/* On a device, `data` may be a handle and not an address, so only byte_offset is advanced. */
static int copy_flat(const struct runtime *runtime, DLTensor source, DLTensor target, size_t size)
{
    int64_t extent = (int64_t)size;
    source.ndim = target.ndim = 1;
    source.dtype = target.dtype = (DLDataType){kDLUInt, 8, 1};
    source.shape = target.shape = &extent;
    source.strides = target.strides = nullptr;
    return runtime->copy_tensor(&source, &target);
}

static int copy_chunk(const struct runtime *runtime, const DLTensor *descriptor, size_t offset,
                      void *host, size_t size, bool to_device)
{
    DLTensor on_host = {host, {kDLCPU, 0}}, on_device = *descriptor;
    on_device.byte_offset += offset;
    return to_device ? copy_flat(runtime, on_host, on_device, size)
                     : copy_flat(runtime, on_device, on_host, size);
}

int transfer_to_host(const struct runtime *runtime, const DLTensor *descriptor, void *host,
                     size_t size)
{
    return size > 0 ? copy_chunk(runtime, descriptor, 0, host, size, false) : 0;
}

static int copy_with_shape(const struct runtime *runtime, const DLTensor *descriptor, void *host,
                           bool to_device)
{
    DLTensor on_host = *descriptor;
    on_host.data = host;
    on_host.device = (DLDevice){kDLCPU, 0};
    on_host.byte_offset = 0;
    return to_device ? runtime->copy_tensor(&on_host, descriptor)
                     : runtime->copy_tensor(descriptor, &on_host);
}

static char *allocate_staging_buffer(size_t size)
{
    char *staging = malloc(MAX(size, 1));
    return staging ? staging : fail_null("cannot allocate %zu bytes to stage a copy", size);
}

int transfer_fill(const struct runtime *runtime, const DLTensor *descriptor, size_t size,
                  bool is_one_chunk, int (*produce)(void *chunk, size_t size, void *context),
                  void *context)
{
    bool is_direct = is_cpu(descriptor->device);
    size_t capacity = is_one_chunk ? size : MIN(size, CHUNK_SIZE);
    AUTO_FREE char *staging = is_direct ? nullptr : allocate_staging_buffer(capacity);
    if (!is_direct && !staging)
        return -1;
    for (size_t offset = 0; offset < size; offset += capacity) {
        size_t chunk_size = MIN(capacity, size - offset);
        char *chunk = is_direct ? get_tensor_data(descriptor) + offset : staging;
        if (is_direct && chunk_size >= KIB(64))
            populate_pages(chunk, chunk_size);
        if (produce(chunk, chunk_size, context) < 0)
            return -1;
        if (is_direct)
            continue;
        if ((is_one_chunk ? copy_with_shape(runtime, descriptor, chunk, true)
                          : copy_chunk(runtime, descriptor, offset, chunk, chunk_size, true)) < 0)
            return -1;
    }
    return 0;
}

static int read_from_client(void *chunk, size_t size, void *reader)
{
    return packet_read(reader, chunk, size);
}

static bool is_texture(const struct tensor_view *view)
{
    return view->owner && view->owner->is_texture;
}

static struct tensor_view *read_copy_request(struct session *session, bool has_payload,
                                             uint64_t *size)
{
    struct packet_reader *reader = &session->connection.reader;
    const struct remote_tensor *remote = decode_tensor(reader);
    struct tensor_view *view = remote ? resolve_tensor(session, remote) : nullptr;
    if (!view || packet_read(reader, size, sizeof *size) < 0 || check_extent(view, *size) < 0)
        return nullptr;
    if (reader->remaining != (has_payload ? *size : 0))
        return fail_null("a copy's packet has %ju bytes of data, but %ju are expected",
                         (uintmax_t)reader->remaining, (uintmax_t)(has_payload ? *size : 0));
    if (is_texture(view) && (view->offset > 0 || *size != view->byte_count))
        return fail_null("a texture can be copied only as a whole");
    detect_packing(session, view, *size);
    return view;
}

int transfer_receive(struct session *session)
{
    uint64_t size;
    const struct tensor_view *view = read_copy_request(session, true, &size);
    return view ? transfer_fill(session->runtime, &view->descriptor, (size_t)size, is_texture(view),
                                read_from_client, &session->connection.reader)
                : -1;
}

static int send_in_chunks(struct session *session, struct packet *packet,
                          const DLTensor *descriptor)
{
    struct connection *connection = &session->connection;
    size_t size = packet->tail.size, capacity = MIN(size, CHUNK_SIZE);
    AUTO_FREE char *chunk = allocate_staging_buffer(capacity);
    /* An error can become an exception only before the first chunk is sent. */
    if (!chunk || copy_chunk(session->runtime, descriptor, 0, chunk, capacity, false) < 0 ||
        packet_seal(packet) < 0)
        return -1;
    struct span head = {buffer_data(&packet->head), buffer_size(&packet->head)};
    connection_begin_reply(connection);
    int status = connection_write(connection, head, (struct span){chunk, capacity});
    for (size_t offset = capacity; offset < size && status == 0; offset += capacity) {
        size_t chunk_size = MIN(capacity, size - offset);
        status = copy_chunk(session->runtime, descriptor, offset, chunk, chunk_size, false);
        if (status == 0)
            status =
                connection_write(connection, (struct span){}, (struct span){chunk, chunk_size});
    }
    connection->is_broken |= status < 0;
    connection_end_reply(connection);
    return status;
}

int transfer_send(struct session *session)
{
    uint64_t size;
    const struct tensor_view *view = read_copy_request(session, false, &size);
    if (!view)
        return -1;
    AUTO_PACKET packet;
    AUTO_FREE char *staging = nullptr;
    packet_begin(&packet, CODE_COPY_ACK);
    packet.tail.size = (size_t)size;
    if (size > 0 && is_cpu(view->descriptor.device)) {
        packet.tail.data = get_tensor_data(&view->descriptor);
    } else if (size > 0 && is_texture(view)) {
        packet.tail.data = staging = allocate_staging_buffer(packet.tail.size);
        if (!staging || copy_with_shape(session->runtime, &view->descriptor, staging, false) < 0)
            return -1;
    } else if (size > 0) {
        return send_in_chunks(session, &packet, &view->descriptor);
    }
    return connection_send_reply(&session->connection, &packet, -1);
}

int transfer_among(const struct session *session, const struct tensor_view *source,
                   const struct tensor_view *target)
{
    if (check_packing_known(session, &target->descriptor) < 0)
        return -1;
    size_t size = get_tensor_extent(session, &target->descriptor);
    if (check_extent(source, size) < 0)
        size = target->byte_count;
    if (size == 0)
        return 0;
    if (is_texture(source) || is_texture(target))
        return session->runtime->copy_tensor(&source->descriptor, &target->descriptor);
    if (!is_cpu(source->descriptor.device) || !is_cpu(target->descriptor.device))
        return copy_flat(session->runtime, source->descriptor, target->descriptor, size);
    memmove(get_tensor_data(&target->descriptor), get_tensor_data(&source->descriptor), size);
    return 0;
}
