/*
 * inih reports neither empty sections nor line numbers, and accepts no CR as a line end, so it is
 * given one line at a time. Its inline comments ignore quotes, so those are removed here.
 */
#include "config/file.h"

#include "base/error.h"
#include "base/strings.h"

#include <ctype.h>
#include <ini.h>
#include <limits.h>
#include <stdio.h>
#include <utlist.h>

constexpr size_t MAX_FILE_SIZE = MIB(1);
#define WHITESPACE " \t\v\f"
enum { MAX_TITLE_LENGTH = 48 }; /* inih truncates longer ones */

struct parser {
    const char *path;
    char *line;
    int line_number;
    struct config_file *file;
    int stack_line; /* of [stack], or 0 */
    struct raw_settings *raw;
    unsigned scope; /* of the section that `raw` belongs to */
    bool has_failed;
};

/* Returns the length of `value` before a comment that is outside quotes. */
static size_t measure_value(const char *value, bool follows_space)
{
    const char *cursor = value;
    for (; *cursor; cursor++) {
        bool starts_word = cursor == value ? follows_space : isspace((unsigned char)cursor[-1]);
        if (starts_word && strchr("#;", *cursor))
            break;
        bool may_open_quote = starts_word || cursor == value || strchr("=:", cursor[-1]);
        if (may_open_quote && strchr("\"'", *cursor) && strchr(cursor + 1, *cursor))
            cursor = strchr(cursor + 1, *cursor);
    }
    while (cursor > value && isspace((unsigned char)cursor[-1]))
        cursor--;
    return (size_t)(cursor - value);
}

/* Returns a copy without its comment, and without quotes that enclose all of it. */
static char *strip_value(const char *value, bool follows_space)
{
    size_t length = measure_value(value, follows_space);
    bool is_quoted =
        length >= 2 && strchr("\"'", *value) && strchr(value + 1, *value) == value + length - 1;
    return check_allocation(is_quoted ? strndup(value + 1, length - 2) : strndup(value, length));
}

struct section *config_add_section(struct config_file *file, enum role_id role, const char *name)
{
    struct section *section = NEW(struct section);
    *section = (struct section){role, copy_string(name)};
    LL_APPEND(file->sections, section);
    return section;
}

void config_clear(struct config_file *file)
{
    struct section *section, *next;
    LL_FOREACH_SAFE (file->sections, section, next) {
        raw_settings_clear(&section->raw);
        free(section->name);
        free(section->location);
        free(section);
    }
    raw_settings_clear(&file->stack);
    file->sections = nullptr;
}

static int open_stack(struct parser *parser)
{
    if (parser->stack_line)
        return fail("[stack] repeats the name at %s:%d", parser->path, parser->stack_line);
    parser->stack_line = parser->line_number;
    parser->raw = &parser->file->stack;
    parser->scope =
        FOR_SUPERVISOR | FOR_SERVICE | FOR_COMPOSING | FOR_TRACKER | FOR_SERVER | FOR_VARS;
    return 0;
}

static int open_role(struct parser *parser, const char *title, enum role_id role, const char *name)
{
    struct section *section;
    LL_FOREACH (parser->file->sections, section)
        if (string_equal(section->name, name))
            return fail("[%s] repeats the name at %s", title, section->location);
    section = config_add_section(parser->file, role, name);
    section->location = format_string("%s:%d", parser->path, parser->line_number);
    parser->raw = &section->raw;
    parser->scope = role_kinds[role].scope;
    return 0;
}

static int open_section(struct parser *parser, const char *title)
{
    const char *after = strchr(parser->line, ']') + 1;
    after += strspn(after, WHITESPACE);
    if (!strchr("#;", *after))
        return fail("'%s' follows the section's title; put it on a line of its own", after);
    if (strlen(title) > MAX_TITLE_LENGTH)
        return fail("a section's title has at most %d bytes", MAX_TITLE_LENGTH);

    AUTO_STRINGS words = split_string(title, WHITESPACE "\"'");
    const char *word = words.count > 0 ? words.items[0] : nullptr;
    const char *name = words.count > 1 ? words.items[1] : nullptr;
    enum role_id role = word ? find_role(word) : ROLE_COUNT;
    bool is_stack = word && strcasecmp(word, "stack") == 0;
    if (role == ROLE_COUNT && !is_stack)
        return fail("unknown section [%s]", title);
    const char *kind = is_stack ? "stack" : role_kinds[role].name;
    bool has_name = !is_stack && role_kinds[role].has_section_name;
    if (words.count != (has_name ? 2 : 1))
        return fail("write [%s] as [%s%s]", title, kind, has_name ? " NAME" : "");
    if (name && setting_check("name", name) < 0)
        return -1;
    return is_stack ? open_stack(parser) : open_role(parser, title, role, name ? name : kind);
}

static int add_setting(struct parser *parser, const char *key, const char *text)
{
    const struct setting *setting = setting_find(key, strlen(key));
    if (!setting)
        return fail("unknown key '%s'", key);
    if (!parser->raw)
        return fail("key '%s' comes before any section, such as [stack]", key);
    if (!(setting->scope & parser->scope))
        return fail("key '%s' does not belong in this section%s", key,
                    setting->scope == FOR_TRACKER ? ", but in [tracker]" : "");
    const char *previous = raw_settings_get(parser->raw, setting->name);
    AUTO_FREE char *value =
        strip_value(text, isspace((unsigned char)strpbrk(parser->line, "=:")[1]));
    if (previous && !(setting->separator && string_equal(setting->separator, "\n")))
        return fail("key '%s' is repeated", key);
    AUTO_FREE char *lines = previous ? format_string("%s\n%s", previous, value) : nullptr;
    if (raw_settings_set_checked(setting, lines ? lines : value, parser->raw) < 0)
        return fail("key '%s': %s", key, get_error_message());
    return 0;
}

static int on_pair(void *user, const char *section, const char *key, const char *value)
{
    struct parser *parser = user;
    if (!parser->has_failed)
        parser->has_failed = (*parser->line == '[' ? open_section(parser, section)
                                                   : add_setting(parser, key, value)) < 0;
    return !parser->has_failed;
}

static int parse_line(struct parser *parser)
{
    /* The pair after a title makes inih report the section. */
    bool is_title = *parser->line == '[';
    if (is_title && !strchr(parser->line, ']'))
        return fail("'%s' lacks its closing ]", parser->line);
    AUTO_FREE char *input = format_string("%s\n%s", parser->line, is_title ? "_=\n" : "");
    if (ini_parse_string(input, on_pair, parser) == 0)
        return 0;
    return parser->has_failed ? -1
                              : fail("'%s' is neither [section] nor key = value", parser->line);
}

int config_parse(const char *path, const char *text, size_t size, struct config_file *file)
{
    static const char bom[] = "\xef\xbb\xbf";
    if (memchr(text, '\0', size))
        return fail("%s:1: this is not UTF-8 text; save it as UTF-8", path);
    /* Debian's inih has these as variables. */
    ini_allow_inline_comments = false;
    ini_allow_bom = false;
    ini_use_stack = false;
    ini_allow_realloc = true;
    ini_max_line = INT_MAX / 2;
    AUTO_FREE char *copy = check_allocation(strndup(text, size));
    struct parser parser = {.path = path, .file = file};
    for (char *rest = copy; *rest;) {
        while (skip_prefix(rest, bom))
            rest += strlen(bom);
        parser.line = rest + strspn(rest, WHITESPACE);
        parser.line_number++;
        char *end = rest + strcspn(rest, "\r\n");
        rest = end + (skip_prefix(end, "\r\n") ? 2 : *end ? 1 : 0);
        *end = '\0';
        if (parse_line(&parser) < 0)
            return fail("%s:%d: %s", path, parser.line_number, get_error_message());
    }
    return 0;
}

int config_read(const char *path, struct config_file *file)
{
    FILE *stream = fopen(path, "re");
    if (!stream)
        return fail("%s: %m", path);
    AUTO_FREE char *text = check_allocation(malloc(MAX_FILE_SIZE + 1));
    size_t size = fread(text, 1, MAX_FILE_SIZE + 1, stream);
    int status = ferror(stream)         ? fail("%s: %m", path)
                 : size > MAX_FILE_SIZE ? fail("%s: larger than the limit of 1 MiB", path)
                                        : config_parse(path, text, size, file);
    fclose(stream);
    return status;
}
