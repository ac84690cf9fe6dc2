/* Keeps a window of archive chunks in transit. */
#include "cli/exec/file_transfer.h"

#include "base/error.h"
#include "protocol/exec/archiver.h"
#include "protocol/exec/extractor.h"

enum { PENDING_CHUNKS_MAX = 32 };

/* Returns 1 with a reply, or 0 after any other event, or -1. */
static int wait_for_progress(struct exec_client *client, struct span *reply)
{
    struct signal_event signal;
    int status = exec_client_receive(client, reply);
    if (status != 0)
        return status;
    return exec_client_poll(client, -1, -1, &signal) < 0 ? -1
                                                         : exec_client_check_signal(client, signal);
}

static int wait_until_sent(struct exec_client *client, size_t pending_call_count_max)
{
    while (exec_client_is_sending(client) || client->pending_call_count > pending_call_count_max)
        if (wait_for_progress(client, &(struct span){}) < 0)
            return -1;
    return 0;
}

static struct strings get_destinations(const struct strings *paths)
{
    struct strings destinations = {};
    for (size_t i = 0; i < paths->count; i++) {
        AUTO_STRINGS components = split_string(paths->items[i], "/");
        const char *name = components.count ? components.items[components.count - 1] : ".";
        strings_add(&destinations, string_equal(name, "..") ? "." : name);
    }
    return destinations;
}

int send_inputs(struct exec_client *client, const struct strings *paths)
{
    static char chunk[EXEC_CHUNK_SIZE];
    if (paths->count == 0)
        return 0;
    __attribute__((cleanup(archiver_close))) struct archiver archiver = {paths};
    AUTO_STRINGS destinations = get_destinations(paths);
    if (exec_client_send_list(client, EXEC_OPEN_INPUTS, &destinations) < 0)
        return -1;
    ssize_t size;
    while ((size = archiver_read_chunk(&archiver, chunk)) > 0)
        if (exec_client_send(client, EXEC_WRITE_INPUTS, (struct span){chunk, (size_t)size}) < 0 ||
            wait_until_sent(client, PENDING_CHUNKS_MAX) < 0)
            return -1;
    return size < 0 ? -1 : wait_until_sent(client, 0);
}

static int request_chunks(struct exec_client *client, size_t window)
{
    while (client->pending_call_count < window)
        if (exec_client_send(client, EXEC_READ_RESULTS, (struct span){"", 0}) < 0)
            return -1;
    return 0;
}

int fetch_results(struct exec_client *client, const struct strings *paths,
                  const char *output_directory)
{
    if (paths->count == 0)
        return 0;
    __attribute__((cleanup(extractor_close))) struct extractor extractor = {
        EXTRACT_RESULTS, output_directory, paths};
    if (exec_client_send_list(client, EXEC_OPEN_RESULTS, paths) < 0)
        return -1;
    /* The window grows with each reply, so that a small result needs few calls. */
    for (size_t reply_count = 0; !extractor_is_complete(&extractor);) {
        struct span chunk;
        if (request_chunks(client, MIN(2 + 2 * reply_count, PENDING_CHUNKS_MAX)) < 0)
            return -1;
        int status = wait_for_progress(client, &chunk);
        if (status > 0 && reply_count++ > 0) /* the first reply is that of EXEC_OPEN_RESULTS */
            status = chunk.size ? extractor_write_chunk(&extractor, chunk.data, chunk.size)
                                : fail("the archive ends before its last entry");
        if (status < 0)
            return -1;
    }
    return wait_until_sent(client, 0) < 0 ? -1 : (int)MIN(extractor.error_count, INT_MAX);
}
