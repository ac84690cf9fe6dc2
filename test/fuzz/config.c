/* Fuzzes the file's parser, each setting's parser, and the plan builder. */
#include "fuzz.h"

#include "config/plan.h"
#include "os/workdir.h"

#include <sys/mman.h>

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    AUTO_CLOSE int file = memfd_create("config", 0);
    write_all(file, data, size);
    AUTO_FREE char *path = get_descriptor_path(file);
    AUTO_RAW_SETTINGS flags = {};
    AUTO_PLAN plan = {};
    raw_settings_set(&flags, "config", path);
    plan_make(&(struct plan_request){.flags = &flags}, &plan);
    return 0;
}
