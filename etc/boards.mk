# Cross-building: the agents that are copied to boards, and the wheel's program.
# The top Makefile includes this.

# Tools, sources and objects, which builds of several kinds can share.
CROSS ?= build/cross
# Agents that have been built already, for a package that is to carry those.
AGENTS_FROM ?=

x86_64-static.target := x86_64-linux-musl
x86_64-gnu.target := x86_64-linux-gnu.2.28
aarch64-static.target := aarch64-linux-musl
aarch64-gnu.target := aarch64-linux-gnu.2.28
armv7-static.target := arm-linux-musleabihf -mcpu=generic+v7a+vfp3d16-neon-d32
riscv64-static.target := riscv64-linux-musl
AGENT_KINDS := x86_64-static x86_64-gnu aarch64-static aarch64-gnu armv7-static riscv64-static
HOST_KIND := $(shell uname -m)-gnu
AGENTS = $(AGENT_KINDS:%=$(BUILD)/boards/agent-%)

AGENT_SOURCES := $(sort $(shell find $(wildcard src/protocol/exec) src/base src/os src/runtime src/client/transport src/client/session src/session src/slot src/board/link src/board/agent -name '*.c') \
	$(addprefix src/,config/lists.c config/raw_settings.c config/setting_table.c net/address.c net/admission.c net/connect.c net/dial.c net/frame.c net/stream.c \
		protocol/raw_settings.c protocol/message.c protocol/outcome.c protocol/control/channel.c protocol/control/control.c protocol/tvm/handshake.c protocol/tvm/measure.c \
		protocol/tvm/decode.c protocol/tvm/dialect.c protocol/tvm/encode.c protocol/tvm/value.c protocol/tvm/version.c))

ZIG_REQUIREMENT := ziglang==0.17.1
CROSS_TOOLS := $(CROSS)/zig $(CROSS)/sources.downloaded

.PHONY: boards agents agent-sources portable zig-requirement
boards:
	@PYTHON='$(PYTHON)' etc/packages install build boards
	@$(MAKE) --no-print-directory -s -j$$(nproc) agents
agents: $(AGENTS) | $(CROSS_TOOLS)
	@cp -ru $(CROSS)/licences $(BUILD)/boards

$(CROSS)/zig:
	@etc/cross-compiler $(PYTHON) $(ZIG_REQUIREMENT) $(CROSS)
$(CROSS)/sources.downloaded:
	@PYTHON='$(PYTHON)' etc/packages install build boards
	@etc/cross-sources $(CROSS) && touch $@
zig-requirement:
	@echo $(ZIG_REQUIREMENT)

# What etc/build-agent needs. The archive is reproducible, since its digest names the agents' cache.
agent-sources: $(CROSS)/sources.downloaded
	@mkdir -p $(BUILD)/boards && cp -r etc/build-agent $(CROSS)/licences $(BUILD)/boards
	@tar -czf $(BUILD)/boards/sources.tar.gz --sort=name --mtime=2000-01-01 --owner=0 --group=0 --numeric-owner \
		--exclude=src/python --exclude='*.hpp' Makefile etc/*.mk etc/agent.ld etc/cross-libraries test/tests.mk src \
		include/rpcstack -C $(CROSS) sources.downloaded include $$(cd $(CROSS) && find sources/libev-* sources/msgpack-c-*/src \
		sources/libinih-* sources/jansson-*/src sources/zlib-* sources/libdeflate-* -name '*.[ch]' | sort)

$(BUILD)/boards/agent-%: $(or $(AGENTS_FROM),$(CROSS))/agent-%
	@mkdir -p $(@D) && cp $< $@.new && mv $@.new $@

# The program and the library, which then need only glibc 2.28.
portable: boards
	@$(MAKE) --no-print-directory -s $(CROSS)/$(HOST_KIND)/others.a
	@$(MAKE) --no-print-directory -s -j$$(nproc) CC='$(CROSS)/zig cc -target $($(HOST_KIND).target)' \
		CPPFLAGS='-isystem $(CROSS)/include' CFLAGS='-O2 -g0' LDFLAGS='-Wl,-rpath,\$$$$ORIGIN' \
		LIBRARIES='$(CROSS)/$(HOST_KIND)/others.a -lunwind -lm' CLIENT_LIBRARIES='$$(LIBRARIES)' \
		$(BUILD)/rpcstack $(BUILD)/librpcstack.so
	@etc/cross-optional $(CROSS) $(BUILD) $($(HOST_KIND).target)

define link_rule
$(CROSS)/agent-$(1): $(AGENT_SOURCES:%.c=$(CROSS)/$(1)/%.o) $(CROSS)/$(1)/others.a
	$(CROSS)/zig cc -target $($(1).target) -O2 -g -w -Wl,--gc-sections,-z,now $(if $(findstring gnu,$(1)),-rdynamic) \
		-T etc/agent.ld -o $$@ $$^ -lm -lunwind
endef

define compile_rules
$(CROSS)/$(1)/%.o: %.c etc/boards.mk | $(CROSS_TOOLS)
	@mkdir -p $$(@D)
	$(CROSS)/zig cc -target $($(1).target) $(AGENT_FLAGS) $(if $(findstring static,$(1)),-DRPCSTACK_STATIC) -MMD -MP -c -o $$@ $$<

$(CROSS)/$(1)/others.a: | $(CROSS_TOOLS)
	etc/cross-libraries $(CROSS) $$@ $($(1).target)
endef

AGENT_FLAGS := -std=gnu23 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -Isrc -isystem $(CROSS)/include -O2 -g0 $(OWN_CFLAGS) \
	-fasynchronous-unwind-tables
$(foreach kind,$(AGENT_KINDS),$(eval $(call compile_rules,$(kind))))
$(foreach kind,$(if $(AGENTS_FROM),,$(AGENT_KINDS)),$(eval $(call link_rule,$(kind))))
-include $(wildcard $(foreach kind,$(AGENT_KINDS),$(AGENT_SOURCES:%.c=$(CROSS)/$(kind)/%.d)))
