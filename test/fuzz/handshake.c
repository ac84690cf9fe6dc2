/* Feeds arbitrary bytes to the handshake. */
#include "fuzz.h"

#include "protocol/tvm/handshake.h"

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    struct handshake handshake;
    ssize_t needed_size = handshake_parse(data, size, &handshake);
    if (needed_size > 0 && size + (size_t)needed_size > HANDSHAKE_HEADER_SIZE + HANDSHAKE_KEY_MAX)
        abort();
    if (needed_size == 0 &&
        (strlen(handshake.name) > HANDSHAKE_KEY_MAX || !(handshake.timeout >= 0)))
        abort();
    return 0;
}
