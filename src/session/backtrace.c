/* Walks the stack with the compiler's unwinder, and looks addresses up in symbol tables. */
#include "session/backtrace.h"

#include "os/process.h"
#include "os/symbols.h"
#include "runtime/loader/image.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unwind.h>

enum { SHOWN_FRAMES_MAX = 8, WALKED_FRAMES_MAX = 64 };

static uintptr_t stack_base;

struct unwind_state {
    uintptr_t instruction;
    char *text;
    size_t capacity;
    int shown_count, walked_count;
    bool is_past_handler;
};

void mark_backtrace_base()
{
    stack_base = MAX(stack_base, (uintptr_t)__builtin_frame_address(0));
}

static const char *find_function_in_file(const char *path, uintptr_t *address)
{
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    struct elf elf;
    char *bytes = fstat(file, &status) < 0
                      ? MAP_FAILED
                      : mmap(nullptr, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    return bytes != MAP_FAILED && elf_open(&elf, bytes, (size_t)status.st_size) == 0
               ? elf_find_function(&elf, address)
               : nullptr;
}

/*
 * Returns the path, "" for this program, or nullptr. *address becomes an offset in the function or
 * file.
 */
static const char *symbolize_address(uintptr_t *address, const char **function)
{
    for (const struct image *image = get_started_images(); image; image = image->next) {
        if (*address - (uintptr_t)image->start >= image->size)
            continue;
        for (size_t i = 0; i < image->file_count && !*function; i++)
            *function = elf_find_function(&image->files[i].elf, address);
        *address -= *function ? 0 : (uintptr_t)image->start;
        return image->name;
    }
    uintptr_t bias;
    const char *path = find_mapped_file_and_bias(*address, &bias);
    *address -= bias;
    *function = path ? find_function_in_file(*path ? path : executable_path, address) : nullptr;
    return path;
}

/* A return address may already lie in the next function. */
static void append_frame(struct unwind_state *state, uintptr_t address, bool is_return)
{
    const char *function = nullptr;
    address -= is_return;
    const char *path = symbolize_address(&address, &function);
    if (path && !*path && is_return)
        return;
    size_t length = strlen(state->text);
    snprintf(state->text + length, state->capacity - length, "#%d %.100s%s0x%jx in %.100s\n",
             state->shown_count++, function ? function : "", function ? "+" : "",
             (uintmax_t)address + is_return,
             !path   ? "no module"
             : *path ? get_basename(path)
                     : "rpcstack");
}

#ifdef __arm__
static void unwind_stack(struct unwind_state *)
{
}
#else
void register_frame(void *record) __asm__("__register_frame");
/* LLVM's unwinder takes one record. GCC's reads on to the section's end, and allows no overlap. */
[[gnu::weak]] void llvm_unwinder_marker() __asm__("__unw_add_dynamic_fde");

/* Called only after a crash, because nothing else unwinds through a kernel. */
static void register_frames(const struct elf *elf)
{
    FOR_EACH_SECTION (elf, section) {
        if (!(section->sh_flags & SHF_ALLOC) ||
            !string_equal(elf_get_section_name(elf, section), ".eh_frame"))
            continue;
        char *record = address_to_pointer(section->sh_addr), *end = record + section->sh_size;
        for (uint32_t head[2]; end - record >= 8 && memcpy(head, record, sizeof head) && head[0];
             record += 4 + head[0])
            if (head[1]) { /* an FDE, not a CIE */
                register_frame(record);
                if (!llvm_unwinder_marker)
                    break;
            }
    }
}

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *frame, void *context)
{
    struct unwind_state *state = context;
    uintptr_t address = _Unwind_GetIP(frame), top = _Unwind_GetCFA(frame);
    if (state->is_past_handler && (!address || (top > stack_base && top - stack_base < KIB(64))))
        return _URC_END_OF_STACK;
    if (state->is_past_handler)
        append_frame(state, address, true);
    /* LLVM's unwinder reports the faulting address plus one. */
    state->is_past_handler |= address - state->instruction <= 1;
    return state->shown_count < SHOWN_FRAMES_MAX && ++state->walked_count < WALKED_FRAMES_MAX
               ? _URC_NO_REASON
               : _URC_END_OF_STACK;
}

static void unwind_stack(struct unwind_state *state)
{
    for (const struct image *image = get_started_images(); image; image = image->next)
        for (size_t i = 0; i < image->file_count; i++)
            register_frames(&image->files[i].elf);
    _Unwind_Backtrace(visit_frame, state);
}
#endif

void write_backtrace(struct fault fault, char *text, size_t capacity)
{
    struct unwind_state state = {fault.instruction, text, capacity};
    append_frame(&state, fault.instruction, false);
    unwind_stack(&state);
    if (state.shown_count == 1 && fault.caller)
        append_frame(&state, fault.caller & ~(uintptr_t)1, true);
}
