/* Stores each thread's last error. */
#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

static thread_local char text[KIB(4)];
static thread_local enum error_code code;

void set_error_with_code(enum error_code new_code, const char *pattern, ...)
{
    int saved_errno = errno;
    char formatted[sizeof text];
    va_list args;
    va_start(args, pattern);
    vsnprintf(formatted, sizeof formatted, pattern, args);
    va_end(args);
    memcpy(text, formatted, strlen(formatted) + 1);
    code = new_code;
    errno = saved_errno;
}

const char *get_error_message()
{
    return text;
}

enum error_code get_error_code()
{
    return code;
}

bool is_new_error(char **last)
{
    if (*last && string_equal(*last, text))
        return false;
    free(*last);
    *last = copy_string(text);
    return true;
}
