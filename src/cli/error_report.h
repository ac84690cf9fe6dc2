/* How a command reports its failure. */
#pragma once

/* Reports get_error_message() to the user, and to any program that waits for the stack. Returns
 * `status`. */
int report_error(int status);
/* Makes report_error() write to standard output too, in a line with the prefix ERROR_LINE. */
void enable_error_line();
#define ERROR_LINE "RPCSTACK_ERROR="
