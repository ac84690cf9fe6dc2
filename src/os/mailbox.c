/* Maps mailboxes, and moves them between their three states. */
#include "os/mailbox.h"

#include "os/memory.h"
#include "os/socket.h"

#include <stdio.h>
#include <sys/mman.h>

#define NAME_PREFIX "rpcstack-mailbox-"
enum : uint32_t { CLOSED, OPEN, FULL };
constexpr double POLL_SECONDS = 5e-6;

struct mailbox_pair *mailbox_pair_create(char secret[MAILBOX_SECRET_SIZE], int *fd)
{
    char name[sizeof NAME_PREFIX + MAILBOX_SECRET_SIZE];
    if (try_generate_random_hex(secret, MAILBOX_SECRET_SIZE) < 0)
        return nullptr;
    snprintf(name, sizeof name, NAME_PREFIX "%s", secret);
    *fd = create_sealed_file(name, sizeof(struct mailbox_pair));
    return *fd < 0 ? nullptr : map_shared(*fd, sizeof(struct mailbox_pair));
}

struct mailbox_pair *mailbox_pair_attach(pid_t pid, int fd, const char *secret)
{
    AUTO_FREE char *name = format_string(NAME_PREFIX "%s", secret);
    AUTO_CLOSE int file = open_sealed_file(pid, fd, name, sizeof(struct mailbox_pair));
    return file < 0 ? nullptr : map_shared(file, sizeof(struct mailbox_pair));
}

void mailbox_pair_unmap(struct mailbox_pair **pair)
{
    if (*pair)
        munmap(*pair, sizeof **pair);
    *pair = nullptr;
}

void mailbox_open(struct mailbox *mailbox)
{
    atomic_store_explicit(&mailbox->state, OPEN, memory_order_release);
}

bool mailbox_poll(const struct mailbox *mailbox)
{
    double deadline = get_monotonic_seconds() + POLL_SECONDS;
    while (mailbox->state == OPEN && get_monotonic_seconds() < deadline)
        continue;
    return mailbox->state == FULL;
}

size_t mailbox_close(struct mailbox *mailbox)
{
    size_t size = atomic_exchange(&mailbox->state, CLOSED) == FULL ? mailbox->size : 0;
    return MIN(size, MAILBOX_CAPACITY);
}

bool mailbox_try_send(struct mailbox *mailbox, const struct iovec *parts, size_t count)
{
    size_t size = get_parts_size(parts, count);
    if (size > MAILBOX_CAPACITY || mailbox->state != OPEN)
        return false;
    char *end = mailbox->data;
    for (size_t i = 0; i < count; i++)
        if (parts[i].iov_len > 0)
            end = mempcpy(end, parts[i].iov_base, parts[i].iov_len);
    atomic_store_explicit(&mailbox->size, (uint32_t)size, memory_order_relaxed);
    return atomic_compare_exchange_strong(&mailbox->state, &(uint32_t){OPEN}, FULL);
}
