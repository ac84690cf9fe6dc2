/* Writes an error to the log, and to a program that waits for the stack. */
#include "cli/error_report.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

#include <stdio.h>

static bool is_error_line_enabled;

void enable_error_line()
{
    is_error_line_enabled = true;
}

int report_error(int status)
{
    AUTO_FREE char *line = escape_text(get_error_message());
    if (is_error_line_enabled)
        dprintf(STDOUT_FILENO, ERROR_LINE "%s\n", line);
    log_error("%s", get_error_message());
    return status;
}
