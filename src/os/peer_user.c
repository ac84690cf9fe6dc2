/* Queries the socket diagnostics over netlink, and looks for a socket among the processes. */
#include "os/peer_user.h"

#include "base/error.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

static void encode_address(const struct sockaddr *address, uint16_t *port, uint32_t host[4])
{
    const struct sockaddr_in *v4 = (const void *)address;
    const struct sockaddr_in6 *v6 = (const void *)address;
    *port = v4->sin_port; /* at the same offset in both families */
    if (address->sa_family == AF_INET6)
        memcpy(host, &v6->sin6_addr, sizeof v6->sin6_addr);
    else
        host[0] = v4->sin_addr.s_addr;
}

/* Returns the socket from which to read the reply. */
static int send_diagnostics_request(sa_family_t family, struct inet_diag_sockid id, uint16_t flags)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        .header = {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | flags, 0, 0},
        .body = {.sdiag_family = (uint8_t)family,
                 .sdiag_protocol = IPPROTO_TCP,
                 .idiag_states = 1 << TCP_ESTABLISHED, /* only NLM_F_DUMP uses this */
                 .id = id},
    };
    request.body.id.idiag_cookie[0] = request.body.id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
    AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    return fd < 0 || send(fd, &request, sizeof request, 0) < 0 ? -1 : take_fd(&fd);
}

int get_peer_user(const struct sockaddr *peer, const struct sockaddr *local, uid_t *uid)
{
    struct inet_diag_sockid id = {};
    encode_address(peer, &id.idiag_sport, id.idiag_src);
    encode_address(local, &id.idiag_dport, id.idiag_dst);
    if (peer->sa_family == AF_INET6)
        id.idiag_if = ((const struct sockaddr_in6 *)peer)->sin6_scope_id;

    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply = {};
    AUTO_CLOSE int fd = send_diagnostics_request(peer->sa_family, id, 0);
    if (fd < 0 || recv(fd, &reply, sizeof reply, MSG_DONTWAIT) < 0)
        return fail("socket diagnostics: %m");
    if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return fail("the kernel does not report the peer's socket");
    /*
     * A socket that was written to and closed has no inode and reads as root's. And where there is
     * no such connection, the kernel returns whichever socket listens on that port.
     */
    if (reply.body.idiag_inode == 0 || reply.body.idiag_state == TCP_LISTEN)
        return fail("the peer has already closed its socket");
    *uid = reply.body.idiag_uid;
    return 0;
}

/* The kernel filters by port only, so compare the host here. */
static int search_connections(int from_port, const struct sockaddr *server,
                              struct inet_diag_msg *found)
{
    struct inet_diag_sockid id = {.idiag_sport = htons((uint16_t)from_port)};
    encode_address(server, &id.idiag_dport, id.idiag_dst);
    AUTO_CLOSE int fd = send_diagnostics_request(server->sa_family, id, NLM_F_DUMP);
    char block[KIB(32)];
    for (ssize_t size; fd >= 0 && (size = recv(fd, block, sizeof block, MSG_DONTWAIT)) > 0;) {
        struct nlmsghdr header;
        for (size_t offset = 0; offset + NLMSG_SPACE(sizeof *found) <= (size_t)size;
             offset += NLMSG_ALIGN(header.nlmsg_len)) {
            memcpy(&header, block + offset, sizeof header);
            memcpy(found, block + offset + sizeof header, sizeof *found);
            if (header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
                break;
            if (memcmp(found->id.idiag_dst, id.idiag_dst, sizeof id.idiag_dst) == 0)
                return 0;
        }
    }
    return fail("no socket of this host is connected to the server");
}

static bool holds_socket(int process, const char *socket_name)
{
    int directory = openat(process, "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *files = directory < 0 ? nullptr : fdopendir(directory);
    if (!files) { /* the process may end at any moment */
        close_fd(&directory);
        return false;
    }
    bool holds = false;
    for (const struct dirent *file; !holds && (file = readdir(files));) {
        char target[32] = "";
        holds = readlinkat(directory, file->d_name, target, sizeof target - 1) > 0 &&
                string_equal(target, socket_name);
    }
    closedir(files);
    return holds;
}

static bool is_owner(pid_t pid, const char *socket, struct socket_owner *owner)
{
    AUTO_FREE char *path = format_string("/proc/%d", pid);
    AUTO_CLOSE int process = pid > 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    struct stat status;
    if (process < 0 || fstat(process, &status) < 0 || status.st_uid != owner->uid ||
        !holds_socket(process, socket))
        return false;
    AUTO_CLOSE int name = openat(process, "comm", O_RDONLY | O_CLOEXEC);
    if (name < 0 || read(name, owner->program, sizeof owner->program - 1) <= 0)
        return false;
    owner->program[strcspn(owner->program, "\n")] = '\0';
    owner->pid = pid;
    return true;
}

static void find_process(uint32_t inode, struct socket_owner *owner)
{
    static pid_t last_found; /* one tuner usually holds many devices */
    AUTO_FREE char *socket = format_string("socket:[%u]", inode);
    DIR *processes = is_owner(last_found, socket, owner) ? nullptr : opendir("/proc");
    if (!processes)
        return;
    for (const struct dirent *entry; !owner->pid && (entry = readdir(processes));)
        is_owner((pid_t)strtol(entry->d_name, nullptr, 10), socket, owner);
    closedir(processes);
    last_found = owner->pid;
}

int find_connection_owner(int from_port, const struct sockaddr *server, struct socket_owner *owner)
{
    struct inet_diag_msg found;
    if (search_connections(from_port, server, &found) < 0)
        return -1;
    *owner = (struct socket_owner){.uid = found.idiag_uid};
    find_process(found.idiag_inode, owner);
    return 0;
}
