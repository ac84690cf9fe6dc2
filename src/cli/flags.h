/* Parses a command's flags: --name value and --name=value. */
#pragma once

#include "cli/command.h"

enum parse_result { PARSE_OK, PARSE_ERROR, PARSE_HELP };

/* `words` ends with nullptr. Flags go into `raw` and `assignments`, the rest into `operands`. */
enum parse_result flags_parse(const struct command *command, char **words, struct raw_settings *raw,
                              struct strings *operands, struct strings *assignments);
/* A new list, for a repeatable flag whose values may contain any separator. */
struct strings get_flag_values(const struct arguments *arguments, const char *name);

static inline bool is_help_flag(const char *word)
{
    return string_equal(word, "--help") || string_equal(word, "-h");
}
