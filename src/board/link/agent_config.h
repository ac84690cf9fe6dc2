/* The configuration that the host sends to an agent before the link opens. */
#pragma once

#include "base/buffer.h"
#include "base/digest.h"
#include "config/settings.h"

enum { BUNDLES_MAX = 2, BUNDLE_FILES_MAX = 16 };

/* The libraries of one runtime. The board caches them in a directory named after `digest`. */
struct bundle {
    struct digest digest;
    size_t file_count;
    struct bundle_file {
        char name[64];
        struct digest digest;
    } files[BUNDLE_FILES_MAX];
};

struct agent_config {
    struct raw_settings settings; /* only those that apply on the board */
    size_t bundle_count;
    struct bundle bundles[BUNDLES_MAX];
};

/*
 * `environment` is the value of --env. It is sent first, since the agent must execute itself again
 * for variables such as LD_LIBRARY_PATH to take effect.
 */
void agent_config_encode(const char *environment, const struct agent_config *config,
                         struct buffer *bytes);
/* These block, and read no byte beyond their message. */
char *agent_config_receive_environment(int fd);
int agent_config_receive(int fd, struct agent_config *config);
