VERSION := 0.3.0

PREFIX ?= /usr/local
BUILD ?= build
CFLAGS ?= -O2 -g
PKG_CONFIG ?= pkg-config
PYTHON ?= python3

# msgpack-c changed its module's name at 6.0, and Debian its package's.
MSGPACK := $(shell $(PKG_CONFIG) --exists msgpack-c 2>/dev/null && echo msgpack-c || echo msgpack)
MODULES := $(MSGPACK) inih jansson zlib libdeflate
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes \
	-Wformat-security -Wno-missing-field-initializers
OWN_CPPFLAGS := -std=gnu23 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -DRPCSTACK_VERSION='"$(VERSION)"' \
	-Isrc -Iinclude $(shell $(PKG_CONFIG) --cflags $(MODULES) 2>/dev/null)
OWN_CFLAGS := $(WARNINGS) -pthread -fPIC -fvisibility=hidden -fno-math-errno -ftree-vectorize \
	-ffunction-sections -fdata-sections
LIBRARIES := $(shell $(PKG_CONFIG) --libs $(MODULES) 2>/dev/null) -lev -ldl -lm -pthread
COMPILE = $(CC) $(OWN_CPPFLAGS) $(CPPFLAGS) $(OWN_CFLAGS) $(CFLAGS)
# Binding every symbol at start spares each forked worker from doing it again.
LINK = $(CC) $(CFLAGS) -static-libgcc -Wl,-z,now $(LDFLAGS)

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(sort $(shell find $(1) -name '*.c' -not -path 'src/python/*')))
# The program uses the protocol clients too, so those are in the core.
CLIENT := $(filter-out $(call objects,$(addprefix src/client/,transport tracker session)),$(call objects,src/client src/vars/client))
CLI := $(call objects,src/cli) $(BUILD)/obj/manual_pages.o
AGENT := $(call objects,src/board/agent)
CORE := $(filter-out $(CLIENT) $(CLI) $(AGENT) $(call objects,src/examples),$(call objects,src))
CLIENT_LIBRARIES := $(shell $(PKG_CONFIG) --libs $(MSGPACK) jansson 2>/dev/null) -lm -pthread
SONAME := librpcstack.so.0
EXAMPLES := $(patsubst src/%.c,$(BUILD)/%,$(wildcard src/examples/*.c))

.PHONY: all up clean version FORCE
all: $(BUILD)/rpcstack $(BUILD)/librpcstack.a $(BUILD)/librpcstack.so $(EXAMPLES)

# Builds `all`, so that a later `sudo make install` creates no root-owned files here.
up:
	@etc/packages install build
	@$(MAKE) --no-print-directory -s -j$$(nproc) all >&2
	@exec $(BUILD)/rpcstack up $(ARGS)

# Kernels find the host's functions among the program's exports.
$(BUILD)/rpcstack: $(CLI) $(CORE)
	$(LINK) -rdynamic -o $@ $^ $(LIBRARIES) $(LDLIBS)

# The linker takes from the core what the library's public functions reach, and nothing else.
$(BUILD)/$(SONAME): $(CLIENT) $(BUILD)/obj/core.a
	$(LINK) -shared -Wl,-soname,$(SONAME),--gc-sections -o $@ $^ $(CLIENT_LIBRARIES)

$(BUILD)/librpcstack.so: $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $@

# One object with only the public symbols, so that internal ones cannot clash with the host program's.
$(BUILD)/librpcstack.a: $(CLIENT) $(BUILD)/obj/core.a
	$(CC) -r -nostdlib -Wl,--gc-sections,--gc-keep-exported -o $(BUILD)/obj/librpcstack.o $^
	$$($(CC) -print-prog-name=objcopy) --localize-hidden --strip-unneeded $(BUILD)/obj/librpcstack.o
	rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/librpcstack.o

$(BUILD)/examples/%: $(BUILD)/obj/src/examples/%.o $(BUILD)/librpcstack.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(CLIENT_LIBRARIES)

# The library knows where the program is installed, so a new PREFIX compiles that file again.
$(BUILD)/obj/src/client/stack/stack.o: OWN_CPPFLAGS += -DRPCSTACK_PROGRAM='"$(PREFIX)/bin/rpcstack"'
$(BUILD)/obj/src/client/stack/stack.o: $(BUILD)/obj/prefix
$(BUILD)/obj/prefix: FORCE | $(BUILD)/obj/checked
	@echo '$(PREFIX)' | cmp -s - $@ || echo '$(PREFIX)' >$@

# The program contains its manual, so that `rpcstack help` needs neither man(1) nor installed pages.
$(BUILD)/obj/manual_pages.o: $(sort $(wildcard man/*)) man etc/embed-manual src/cli/manual.h Makefile | $(BUILD)/obj/checked
	etc/embed-manual $(VERSION) $(filter man/%,$^) >$(@:.o=.c)
	$(COMPILE) -c -o $@ $(@:.o=.c)

$(BUILD)/obj/core.a: $(CORE)
	rm -f $@ && $(AR) rcs $@ $^

$(BUILD)/obj/%.o: %.c Makefile | $(BUILD)/obj/checked
	@mkdir -p $(@D)
	$(COMPILE) -MMD -MP -c -o $@ $<

$(BUILD)/obj/checked:
	@CC='$(CC) $(CPPFLAGS)' PKG_CONFIG='$(PKG_CONFIG)' etc/packages check build
	@printf '#if __GNUC__ < 16 && __clang_major__ < 22\n#error\n#endif\n' | $(CC) -E -xc - >/dev/null 2>&1 || \
		{ echo "rpcstack needs GCC 16 or Clang 22, and $(CC) is older. Name another with CC." >&2; exit 1; }
	@mkdir -p $(@D) && touch $@

version:
	@echo $(VERSION)

clean:
	rm -rf $(BUILD)

.SECONDARY:
include etc/boards.mk etc/install.mk test/tests.mk
-include $(wildcard $(BUILD)/obj/*/*.d $(BUILD)/obj/*/*/*.d $(BUILD)/obj/*/*/*/*.d)
