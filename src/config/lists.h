/* The settings whose values are lists. */
#pragma once

#include "base/strings.h"

/* Words of NAME=VALUE, in which quotes keep spaces. They are assigned in the list. */
int parse_assignments(const char *text, struct strings *variables);
