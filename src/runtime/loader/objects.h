/* Links object files in memory, as a linker and then the dynamic linker would. */
#pragma once

#include "runtime/loader/image.h"
#include "runtime/loader/relocation.h"

struct archive_member {
    char *name;
    char *bytes; /* from malloc() */
    size_t size;
};

/* Takes ownership of the members' bytes, even on failure. Runs none of the code. */
struct image *link_objects(const char *name, struct archive_member *members, size_t count,
                           const struct processor *processor, symbol_resolver *import);
