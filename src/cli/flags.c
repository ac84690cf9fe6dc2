/* Matches a command line against the table of settings. */
#include "cli/flags.h"

#include "base/error.h"
#include "base/strings.h"
#include "config/board.h"

/* TVM's programs accept any unambiguous prefix of a flag. */
static const struct setting *find_abbreviated(const struct command *command, const char *name,
                                              size_t length)
{
    AUTO_STRINGS flags = split_string(command->tvm_flags, " ");
    const char *found = nullptr;
    for (size_t i = 0; i < flags.count; i++) {
        if (strncmp(flags.items[i], name, length) != 0)
            continue;
        if (found)
            return nullptr;
        found = flags.items[i];
    }
    return found && !string_equal(name, "h") ? setting_find(found, strlen(found)) : nullptr;
}

static bool requests_help(const struct command *command, const char *word)
{
    return is_help_flag(word) ||
           (command->tvm_flags && (string_equal(word, "--he") || string_equal(word, "--hel")));
}

/* Returns the number of arguments that the flag consumed. */
static int parse_flag(const struct command *command, char **words, struct raw_settings *raw,
                      struct strings *assignments)
{
    const char *name = skip_prefix(*words, "--");
    size_t length = name ? strcspn(name, "=") : 0;
    const struct setting *setting = name ? setting_find(name, length) : nullptr;
    if (name && (!setting || !(setting->scope & command->scope)))
        setting = find_abbreviated(command, name, length);
    if (!setting)
        return fail("%s has no flag %.*s; see rpcstack %s --help", command->name,
                    (int)strcspn(*words, "="), *words, command->name);
    if (command->tvm_flags && string_equal(name + length, "=") &&
        skip_prefix(setting->name, "port"))
        return 1; /* for tvm_rpc, an empty port means the default */
    bool takes_next = !name[length] && setting->placeholder;
    if (takes_next && (!words[1] || skip_prefix(words[1], "--")))
        return fail("--%s needs a value: %s", setting->name, setting->placeholder);
    const char *value = takes_next ? words[1] : name[length] ? name + length + 1 : "true";
    const char *board =
        is_board_setting(setting->name) ? raw_settings_get(raw, setting->name) : nullptr;
    if (board && *board && *value && !string_equal(board, value))
        return fail("--%s names two boards, '%s' and '%s'; give each a section of --config",
                    setting->name, board, value);
    const char *previous = setting->separator ? raw_settings_get(raw, setting->name) : nullptr;
    AUTO_FREE char *combined =
        previous ? format_string("%s%s%s", previous, setting->separator, value) : nullptr;
    if (raw_settings_set_checked(setting, combined ? combined : value, raw) < 0)
        return fail("--%s: %s", setting->name, get_error_message());
    AUTO_FREE char *assignment = format_string("%s=%s", setting->name, value);
    strings_add(assignments, assignment);
    return 1 + takes_next;
}

enum parse_result flags_parse(const struct command *command, char **words, struct raw_settings *raw,
                              struct strings *operands, struct strings *assignments)
{
    bool wraps_command = command->operands && skip_prefix(command->operands, "--");
    for (bool only_operands = false; *words;) {
        if (only_operands || **words != '-') {
            strings_add(operands, *words++);
            only_operands |= wraps_command; /* the flags that follow are the command's own */
        } else if (string_equal(*words, "--")) {
            only_operands = *words++;
        } else if (requests_help(command, *words)) {
            return PARSE_HELP;
        } else {
            int argument_count = parse_flag(command, words, raw, assignments);
            if (argument_count < 0)
                return PARSE_ERROR;
            words += argument_count;
        }
    }
    const char *first = operands->count ? operands->items[0] : nullptr;
    if (first && !command->operands)
        set_error("%s takes no argument such as '%s'; see rpcstack %s --help", command->name, first,
                  command->name);
    else if (!first && command->operands && *command->operands != '[')
        set_error("usage: rpcstack %s [flags] %s", command->name, command->operands);
    else
        return PARSE_OK;
    return PARSE_ERROR;
}

struct strings get_flag_values(const struct arguments *arguments, const char *name)
{
    struct strings values = {};
    for (size_t i = 0; i < arguments->assignments.count; i++) {
        const char *rest = skip_prefix(arguments->assignments.items[i], name);
        if (rest && *rest == '=')
            strings_add(&values, rest + 1);
    }
    return values;
}
