/* Prints the list of commands, the flags of one, or a manual page. */
#include "cli/help.h"

#include "base/error.h"
#include "cli/error_report.h"
#include "cli/manual.h"

#include <ctype.h>

int print_command_list(const struct command *commands, FILE *out)
{
    fputs("usage: rpcstack COMMAND [flags]\n\n"
          "Starts, watches and stops an RPC tracker and RPC servers for Apache TVM.\n\n",
          out);
    for (const struct command *command = commands; command->name; command++)
        fprintf(out, "  %-9s%s\n", command->name, command->summary);
    fputs("\nrpcstack COMMAND --help lists a command's flags, and rpcstack help shows the manual.\n"
          "rpcstack --version prints the version.\n",
          out);
    return EXIT_SUCCESS;
}

int print_command_help(const struct command *command)
{
    printf("usage: rpcstack %s [flags]%s%s\n\n%c%s.\n\n", command->name,
           command->operands ? " " : "", command->operands ? command->operands : "",
           toupper(*command->summary), command->summary + 1);
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        if (!(setting->scope & command->scope))
            continue;
        AUTO_FREE char *flag = format_string("--%s %s", setting->name,
                                             setting->placeholder ? setting->placeholder : "");
        printf("  %-30s %s", flag, setting->help);
        printf(setting->default_text ? " (%s)\n" : "\n", setting->default_text);
    }
    return EXIT_SUCCESS;
}

int print_help(const struct command *commands, const char *topic)
{
    if (!topic) {
        print_command_list(commands, stdout);
        putchar('\n');
        manual_print_topics(stdout);
        return EXIT_SUCCESS;
    }
    const struct manual_page *page = manual_find_page(topic);
    if (page)
        return manual_show_page(page) < 0 ? report_error(EXIT_FAILURE) : EXIT_SUCCESS;
    for (const struct command *command = commands; command->name; command++)
        if (string_equal(command->name, topic))
            return print_command_help(command);
    set_error("'%s' is neither a topic of the manual nor a command", topic);
    report_error(EXIT_USAGE);
    manual_print_topics(stderr);
    return EXIT_USAGE;
}
