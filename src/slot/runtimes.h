/* The runtimes that a slot on this machine offers. Forked workers inherit one that is open. */
#pragma once

#include "config/settings.h"
#include "runtime/installed/locate.h"

/* The result stays valid, and may gain a runtime at each later search. */
const struct installations *slot_runtimes_open(const struct settings *settings);
/* A stack is often started before TVM is installed. This searches at most once a second. */
void slot_runtimes_refresh();
