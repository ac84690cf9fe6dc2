/* Queries to the kernel. */
#include "unit.h"

#include "net/bind.h"
#include "os/peer_user.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>

static int last_directory_fd = -1;

/* Simulates a process that exited after its directory in /proc was opened. */
DIR *fdopendir(int fd)
{
    last_directory_fd = fd;
    errno = ENOENT;
    return nullptr;
}

static void test_find_connection_owner_tolerates_exiting_process(void **)
{
    AUTO_CLOSE int listener = listen_on(LOOPBACK, 0, 1, nullptr);
    AUTO_CLOSE int client = socket(AF_INET, SOCK_STREAM, 0);
    union address server = get_local_address(listener);
    assert_int_equal(connect(client, &server.any, sizeof(struct sockaddr_in)), 0);
    union address from = get_local_address(client);
    struct socket_owner owner;
    assert_int_equal(find_connection_owner(address_get_port(&from), &server.any, &owner), 0);
    assert_int_equal(owner.uid, getuid());
    assert_int_equal(owner.pid, 0);
    assert_true(last_directory_fd >= 0 && fcntl(last_directory_fd, F_GETFD) < 0);
}

RUN_TESTS(TEST(test_find_connection_owner_tolerates_exiting_process))
