/* Opens a shared library when it is first needed, and binds its symbols. */
#include "base/lazy.h"

#include "base/error.h"

#include <dlfcn.h>

int lazy_open(const char *soname, const char *const names[], void **functions, size_t count)
{
    if (functions[count - 1])
        return 0;
    void *library = dlopen(soname, RTLD_NOW);
    for (size_t i = 0; i < count; i++)
        if (!library || !(functions[i] = dlsym(library, names[i])))
            return fail("install the library %s: %s", soname, dlerror());
    return 0;
}
