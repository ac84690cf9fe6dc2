/* Selects the tracker that a command uses. */
#pragma once

#include "config/raw_settings.h"

/* From TVM_TRACKER_HOST and TVM_TRACKER_PORT together. With neither set, the port stays 0. */
int get_inherited_tracker(struct endpoint *tracker);
/*
 * From the flags, else the variables, else the user's running stack, else 127.0.0.1:9190. A stack
 * that --name selects takes precedence over the variables.
 */
int select_tracker(const struct settings *flags, struct endpoint *tracker);
/* From --key, else from TVM_TRACKER_KEY unless --name selects the tracker, else nullptr. */
const char *select_key(const struct settings *flags);
