/* The functions that load modules and look up their functions. */
#include "base/error.h"
#include "runtime/loader/compiler.h"
#include "session/crash.h"
#include "session/functions/files.h"
#include "session/functions/functions.h"
#include "session/functions/loading.h"

#include <stdio.h>

/* A session on a device that cannot load modules still ends normally, so count the failures. */
static int load_module(const struct invocation *call)
{
    const char *name = call->args[0].text;
    const struct session *session = call->context;
    struct shared_state *shared = session->shared;
    AUTO_FREE char *path = resolve_session_path(session, name);
    struct module *module =
        access(path, R_OK) < 0 ? fail_null("%m") : load_module_file(session, path);
    if (module) {
        shared->loads++;
        module->object.label = copy_string(name);
        return return_object(call->result, module);
    }
    set_error("cannot load %s: %s", name, get_error_message());
    shared->failed_loads++;
    snprintf(shared->last_error, sizeof shared->last_error, "%s", get_error_message());
    return -1;
}

static int download_linked_module(const struct invocation *call)
{
    const struct session *session = call->context;
    const char *name = call->args[0].text;
    AUTO_FREE char *path = resolve_session_path(session, name);
    if (ends_with(name, ".so"))
        return return_file(call->result, path);
    AUTO_FREE char *library = is_object_code_path(name)
                                  ? compile_library(path, session->work_directory)
                                  : fail_null("the file name must end in .o, .tar or .so");
    return library ? return_file(call->result, library)
                   : fail("cannot link %s: %s", name, get_error_message());
}

static int get_function(const struct invocation *call)
{
    return find_labeled_function(call->args[0].module, call->args[1].text, call->args[2].integer,
                                 call->result);
}

static int import_module(const struct invocation *call)
{
    return call->args[0].module->import(call->args[0].module, call->args[1].module);
}

const struct native module_functions[] = {
    {"tvm.rpc.server.load_module", "s", load_module},
    {"tvm.rpc.server.download_linked_module", "s", download_linked_module},
    {"tvm.rpc.server.ModuleGetFunction", "msi", get_function},
    {"tvm.rpc.server.ImportModule", "mm", import_module},
    {},
};
