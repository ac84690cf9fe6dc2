/* The error function that all interfaces of the library share. */
#include <rpcstack/error.h>

#include "base/error.h"

const char *rpcstack_error()
{
    return get_error_message();
}
