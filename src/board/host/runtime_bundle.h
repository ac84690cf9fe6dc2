/* Builds an agent's configuration: its settings, and the runtimes to copy to the board. */
#pragma once

#include "base/strings.h"
#include "board/link/agent_config.h"

/* Where the files of each bundle are on the host. */
struct bundle_paths {
    struct strings files[BUNDLES_MAX];
};

/* Checks only that the host has the runtimes that --runtime names. */
int runtime_bundle_check(const struct settings *settings);
/* Appends the configuration to `bytes`. Hashes the files again, since they may be rebuilt. */
int runtime_bundle_encode_config(const struct settings *settings, struct bundle_paths *paths,
                                 struct buffer *bytes);
int runtime_bundle_open_file(const struct bundle_paths *paths, int bundle_index, int file_index);
