/* Inspects loaded libraries with calls that both glibc and musl have. */
#include "os/symbols.h"

#include <dlfcn.h>
#include <link.h>
#include <stddef.h>

void *find_library_symbol(void *library, const char *name)
{
    void *address = dlsym(library, name);
    struct link_map *map;
    Dl_info symbol, library_info;
    if (!address || dlinfo(library, RTLD_DI_LINKMAP, &map) < 0 || !dladdr(address, &symbol) ||
        !dladdr(map->l_ld, &library_info))
        return nullptr;
    return symbol.dli_fbase == library_info.dli_fbase ? address : nullptr;
}

const char *find_mapped_file(const void *address)
{
    Dl_info info;
    return dladdr(address, &info) ? info.dli_fname : nullptr;
}

struct search {
    uintptr_t address, bias;
    const char *file;
    bool is_past_program; /* which comes first */
};

static int search_library(struct dl_phdr_info *library, size_t, void *context)
{
    struct search *search = context;
    for (const ElfW(Phdr) *segment = library->dlpi_phdr;
         segment < library->dlpi_phdr + library->dlpi_phnum; segment++)
        if (segment->p_type == PT_LOAD &&
            search->address - library->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
            search->file = search->is_past_program ? library->dlpi_name : "";
            search->bias = library->dlpi_addr;
            return 1;
        }
    search->is_past_program = true;
    return 0;
}

const char *find_mapped_file_and_bias(uintptr_t address, uintptr_t *bias)
{
    struct search search = {address};
    dl_iterate_phdr(search_library, &search);
    *bias = search.bias;
    return search.file;
}
