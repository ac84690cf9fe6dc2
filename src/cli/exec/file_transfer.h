/* Copies files to and from the session's directory. */
#pragma once

#include "cli/exec/calls.h"

/* Each path is copied under its last component. For "." or "..", the directory's contents are. */
int send_inputs(struct exec_client *client, const struct strings *paths);
/* Each path keeps its directories. Returns the number of entries that failed, each logged, or -1.
 */
int fetch_results(struct exec_client *client, const struct strings *paths,
                  const char *output_directory);
