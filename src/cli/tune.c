/* rpcstack tune checks its flags, and becomes the Python module that does the work. */
#include "base/error.h"
#include "cli/command.h"
#include "cli/error_report.h"
#include "os/process.h"

#define INSTALL_ADVICE "pip install \"rpcstack[tuning]\""

/* An empty entry of sys.path is the current directory, whose files must not shadow modules. */
static const char launcher[] =
    "import sys\n"
    "sys.path[:] = filter(None, sys.path)\n"
    "import importlib.util, runpy\n"
    "if not all(map(importlib.util.find_spec, ['rpcstack', 'rpcstack.model'])):\n"
    "    sys.exit('rpcstack: tune needs its Python package in ' + sys.executable +\n"
    "             '; run " INSTALL_ADVICE "')\n"
    "runpy.run_module('rpcstack.model', run_name='__main__', alter_sys=True)\n";

/* A program that was built in a checkout uses that checkout's package, also in child processes. */
static void add_checkout_to_python_path(const char *program)
{
    AUTO_FREE char *directory = get_dirname(program);
    AUTO_FREE char *sources = format_string("%s/../src/python", directory);
    AUTO_FREE char *package = format_string("%s/rpcstack/__init__.py", sources);
    const char *inherited = getenv("PYTHONPATH");
    AUTO_FREE char *search_path =
        inherited && *inherited ? format_string("%s:%s", sources, inherited) : copy_string(sources);
    if (access(package, R_OK) == 0)
        setenv("PYTHONPATH", search_path, true);
}

static int check_usage(const struct arguments *arguments)
{
    if (arguments->operands.count > 1)
        return fail("tune takes one model, but '%s' is a second argument",
                    arguments->operands.items[1]);
    return arguments->flags.output ? 0 : fail("tune needs --output DIR");
}

int command_tune(const struct arguments *arguments)
{
    if (check_usage(arguments) < 0)
        return report_error(EXIT_USAGE);
    AUTO_FREE char *program = realpath(executable_path, nullptr);
    if (!program)
        return fail("cannot resolve %s: %m", executable_path);
    setenv("RPCSTACK_PROGRAM", program, false);
    add_checkout_to_python_path(program);
    const char *python = getenv("RPCSTACK_PYTHON");
    AUTO_STRINGS words = {};
    strings_add(&words, python && *python ? python : "python3");
    strings_add(&words, "-c");
    strings_add(&words, launcher);
    strings_extend(&words, &arguments->operands);
    strings_extend(&words, &arguments->assignments);
    execvp(words.items[0], words.items);
    return fail("cannot run %s: %m; tune needs Python, and then " INSTALL_ADVICE, words.items[0]);
}
