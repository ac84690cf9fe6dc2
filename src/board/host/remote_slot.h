/* A slot on a board. The agent runs a local slot there, and this one relays to it. */
#pragma once

#include "slot/slot.h"

extern const struct slot remote_slot;
