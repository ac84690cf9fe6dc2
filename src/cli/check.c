/* rpcstack check validates a configuration, and prints what each child would get. */
#include "supervisor/check.h"

#include "base/error.h"
#include "cli/command.h"
#include "cli/error_report.h"

#include <stdio.h>

int command_check(const struct arguments *arguments)
{
    AUTO_PLAN plan = {};
    if (!arguments->flags.config)
        set_error("check needs --config FILE");
    if (!arguments->flags.config ||
        plan_make(&(struct plan_request){&arguments->flags.raw}, &plan) < 0 ||
        check_plan(&plan) < 0 || check_reachability(&plan) < 0)
        return report_error(EXIT_USAGE);
    for (const struct child_spec *spec = plan.children; spec; spec = spec->next) {
        printf("%s %s\n", role_kinds[spec->role].name, spec->name);
        for (size_t i = 0; setting_table[i].name; i++)
            for (const char *line = spec->settings.raw.texts[i]; line;
                 line = strchr(line, '\n') ? strchr(line, '\n') + 1 : nullptr)
                printf("    %s = %.*s\n", setting_table[i].name, (int)strcspn(line, "\n"), line);
    }
    return EXIT_SUCCESS;
}
