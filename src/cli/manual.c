/* Looks up, lists and shows the manual pages. */
#include "cli/manual.h"

#include "base/error.h"
#include "base/util.h"

#include <signal.h>

#define PAGER_COMMAND "eval \"${PAGER:-$(command -v less || command -v more || echo cat)}\""

static const char *skip_program_name(const char *name)
{
    const char *rest = skip_prefix(name, "rpcstack");
    return rest && (*rest == '-' || string_equal(rest, ".ini.5")) ? rest + 1 : name;
}

/* Returns the file name without its section, as a new string. */
static char *remove_section(const char *file_name)
{
    return format_string("%.*s", (int)(strrchr(file_name, '.') - file_name), file_name);
}

static bool matches_file_name(const char *topic, const char *file_name)
{
    AUTO_FREE char *name = remove_section(file_name);
    AUTO_FREE char *reference = format_string("%s(%s)", name, file_name + strlen(name) + 1);
    return strcasecmp(topic, name) == 0 || strcasecmp(topic, file_name) == 0 ||
           strcasecmp(topic, reference) == 0;
}

const struct manual_page *manual_find_page(const char *topic)
{
    for (const struct manual_page *page = manual_pages; page->file_name; page++)
        if (matches_file_name(topic, page->file_name) ||
            matches_file_name(topic, skip_program_name(page->file_name)))
            return page;
    return nullptr;
}

static int show_in_pager(const char *text)
{
    FILE *pager = popen(PAGER_COMMAND, "w"); /* NOLINT(bugprone-command-processor) */
    if (!pager)
        return fail("cannot start the pager: %m");
    /* The pager handles Ctrl-C, and may exit before it has read the page. */
    signal(SIGINT, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    fputs(text, pager);
    return pclose(pager) > 0 ? fail("the pager failed; set PAGER to another command") : 0;
}

int manual_show_page(const struct manual_page *page)
{
    if (isatty(STDOUT_FILENO))
        return show_in_pager(page->text);
    for (const char *next = page->text; *next; next++)
        if (next[0] != '\b' && next[1] != '\b')
            putchar(*next);
    return fflush(stdout) == 0 ? 0 : fail("cannot write the output: %m");
}

void manual_print_topics(FILE *out)
{
    fputs("rpcstack help TOPIC shows a page of the manual:\n\n", out);
    for (const struct manual_page *page = manual_pages; page->file_name; page++) {
        AUTO_FREE char *topic = remove_section(skip_program_name(page->file_name));
        fprintf(out, "  %-17s%s", manual_find_page(topic) == page ? topic : page->file_name,
                page->summary);
    }
}
