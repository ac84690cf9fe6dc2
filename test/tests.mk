# Tests, linters, fuzzers and benchmarks. The top Makefile includes this.

VENV := build/venv
TOOLS := build/tools
SUBMAKE := $(MAKE) --no-print-directory -s -j$$(nproc)
SANITIZERS := -O1 -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
UNIT_TESTS := $(patsubst test/%.c,$(BUILD)/test/%,$(wildcard test/unit/*.c))
FUZZERS := $(notdir $(basename $(wildcard test/fuzz/*.c)))
C_FILES = $(shell find src include test -name '*.[ch]')
PYTEST = RPCSTACK=$(BUILD)/rpcstack $(VENV)/bin/python -m pytest -q -n 3 $(PYTEST_ARGS)
# Tests that take minutes have targets of their own, as do those with these markers.
TUNING_TESTS := test/system/search
MODEL_TESTS := test/system/model
TORCH_TESTS := test/system/pytorch
PACKAGE_TESTS := test/system/project/test_packages.py
SYSTEM_TESTS := test/system $(addprefix --ignore ,$(MODEL_TESTS) $(TORCH_TESTS) $(PACKAGE_TESTS))
QUICK_TESTS := $(SYSTEM_TESTS) --ignore $(TUNING_TESTS) -m 'not tuning_script and not static_agent'
# These spend their time in TVM's compiler and server, so they run once, with the sanitizers.
SANITIZED_ONLY := measure/test_reference.py session/test_differential.py
# These are slow, and reach no C code that other tests do not. Each is a prefix of test names.
UNSANITIZED_ONLY := stack/test_python.py::test_plugin \
	stack/test_reload.py::test_reload_offers_device_only_after_session_ends[upstream \
	vars/test_train.py::test_four_ranks vars/test_train.py::test_two_runs
# uv compiles no bytecode, so Python must cache what the tests import.
unexport PYTHONDONTWRITEBYTECODE
# Each test has a new XDG_CACHE_HOME, where these would start with empty caches.
USER_CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)
export ZIG_GLOBAL_CACHE_DIR ?= $(USER_CACHE)/zig
export UV_CACHE_DIR ?= $(USER_CACHE)/uv
FUZZ_SECONDS ?= 600
FUZZ_ARGS ?= -max_total_time=$(FUZZ_SECONDS)

.PHONY: units test test-tools test-programs test-built test-sanitized test-boards test-tuning test-scripts test-models test-torch test-packages test-aarch64 test-machine test-gpu test-portable test-slurm lint fuzz bench bench-vars chaos differential simulation

$(VENV)/installed: test/requirements.txt
	@echo "Installing TVM and the test tools into $(VENV)"
	$(PYTHON) -m venv --without-pip $(VENV)
	etc/pip-install $(VENV)/bin/python -r $<
	@touch $@

# Apart from the virtual environment, because it needs a later apache-tvm-ffi than TVM 0.27 allows.
build/tirx/installed: $(VENV)/installed
	etc/pip-install $(VENV)/bin/python --target $(@D) apache-tvm-tirx==0.1.0a4 apache-tvm-ffi==0.1.16 ml_dtypes==0.6.0
	@touch $@

# The two extra jobs download while the others compile.
test-tools:
	@PYTHON='$(PYTHON)' etc/packages install build boards
	@$(MAKE) --no-print-directory -s -j$$(($$(nproc) + 2)) test-programs $(VENV)/installed build/tirx/installed $(CROSS)/zig
	@$(SUBMAKE) $(BUILD)/boards/agent-$(HOST_KIND)

test-programs:
	@etc/packages install test
	@$(MAKE) $(CROSS)/sources.downloaded all $(TOOLS)/openssh-server.unpacked $(TOOLS)/busybox-static.unpacked \
		$(TOOLS)/toybox.unpacked $$(command -v promtool >/dev/null || echo $(TOOLS)/prometheus.unpacked)

# Installing these would start servers, or replace programs of the system's.
DOWNLOAD := apt-get -qq -o APT::Sandbox::User=root download
$(TOOLS)/%.unpacked:
	@echo "Unpacking Debian's $* into $(TOOLS)"
	@mkdir -p $(TOOLS) && cd $(TOOLS) && { $(DOWNLOAD) $* || { apt-get -qq update && $(DOWNLOAD) $*; }; } && \
		dpkg-deb -x $*_*.deb . && rm $*_*.deb
	@touch $@

# For this machine, and so with the sanitizers of the build.
$(BUILD)/test/agent: $(AGENT) $(BUILD)/obj/core.a
	@mkdir -p $(@D)
	$(LINK) -rdynamic -o $@ $^ $(LIBRARIES)

$(BUILD)/test/unit/%: $(BUILD)/obj/test/unit/%.o $(BUILD)/obj/core.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(LIBRARIES) -lcmocka

units: $(UNIT_TESTS)

test-built: all units $(BUILD)/boards/agent-$(HOST_KIND) $(BUILD)/test/agent
	@[ -z "$$RPCSTACK_SANITIZED" ] || cp $(BUILD)/test/agent $(BUILD)/boards/agent-$(HOST_KIND)
	@for program in $(UNIT_TESTS); do $$program || exit; done
	$(PYTEST) $(QUICK_TESTS) $(addprefix --deselect system/,$(EXCLUDED_TESTS))

test: test-tools
	@$(SUBMAKE) test-built EXCLUDED_TESTS='$(SANITIZED_ONLY)'

test-sanitized: test-tools
	@RPCSTACK_SANITIZED=1 $(SUBMAKE) BUILD=build/sanitized CFLAGS='$(SANITIZERS)' test-built EXCLUDED_TESTS='$(UNSANITIZED_ONLY)'

test-boards: test-tools
	@$(SUBMAKE) agents
	$(PYTEST) $(SYSTEM_TESTS) -m 'static_agent and not tuning_script'

test-tuning: test-tools
	$(PYTEST) $(TUNING_TESTS) -m 'not tuning_script and not static_agent'

test-scripts: test-tools
	$(PYTEST) -n 2 --dist load $(SYSTEM_TESTS) -m tuning_script

test-models: test-tools
	@etc/packages install models
	@$(SUBMAKE) agents
	$(PYTEST) -n 2 $(MODEL_TESTS)

# From conda-forge, since PyPI's PyTorch installs gigabytes of CUDA libraries.
build/torch/installed:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or set TORCH_PYTHON to a Python with PyTorch." >&2; exit 1; }
	micromamba create -y -q -p $(abspath $(@D)) -c conda-forge pytorch-cpu=2.14.1 numpy pytest
	@touch $@

test-torch: test-tools $(if $(TORCH_PYTHON),,build/torch/installed)
	TORCH_PYTHON=$(or $(TORCH_PYTHON),$(abspath build/torch/bin/python)) $(PYTEST) -n 2 $(TORCH_TESTS)

test-packages: test-tools
	@etc/packages install packaging
	@$(SUBMAKE) agents
	$(PYTEST) -n 2 $(PACKAGE_TESTS)

test-aarch64: test-tools
	@etc/packages install cross
	@$(SUBMAKE) $(CROSS)/aarch64-gnu/others.a
	test/aarch64.sh $(VENV)/bin/python $(CROSS)

test-machine: test-tools
	@etc/packages install machine
	@$(SUBMAKE) agents
	test/machine.sh $(VENV)/bin/python

test-gpu: test-tools
	$(PYTEST) test/system/runtime/real_gpu.py

test-portable: test-tools
	test/portable.sh $(CROSS)

chaos: test-tools
	CHAOS_SECONDS=$${CHAOS_SECONDS:-600} $(PYTEST) test/system/stack/test_chaos.py

simulation: test-tools
	VARS_SEEDS=$${VARS_SEEDS:-500} $(PYTEST) test/system/vars/test_vars_simulation.py

differential: test-tools
	DIFFERENTIAL_PROGRAMS=$${DIFFERENTIAL_PROGRAMS:-50} ABORT_COUNT=$${ABORT_COUNT:-20000} \
		$(PYTEST) test/system/session/test_differential.py test/system/slot/test_aborts.py

lint:
	@PYTHON='$(PYTHON)' etc/packages install build boards lint
	@$(SUBMAKE) $(VENV)/installed
	clang-format-22 --dry-run --Werror $(C_FILES)
	printf '%s\n' $(filter-out src/python/%,$(filter %.c,$(C_FILES))) | xargs -P$$(nproc) -n8 clang-tidy-22 --quiet
	$(VENV)/bin/ruff check --no-cache .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	shellcheck src/board/host/bootstrap.sh etc/build-agent
	mandoc -Tlint man/*

$(BUILD)/test/fuzz/%: $(BUILD)/obj/test/fuzz/%.o $(BUILD)/obj/core.a
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer -o $@ $^ $(LIBRARIES)

# Allocations that the wire asks for must fail, as they would on a small board, and not be made.
run-fuzzer-%: $(BUILD)/test/fuzz/%
	@ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=32 TMPDIR=/dev/shm $< \
		-malloc_limit_mb=1073741824 -max_len=4096 -timeout=20 -artifact_prefix=$(BUILD)/$*- \
		$(FUZZ_ARGS) $(BUILD)/corpus/$* >$(BUILD)/$*.log 2>&1 || { tail -n 60 $(BUILD)/$*.log; exit 1; }
	@echo "fuzz $*: $$(tail -n 1 $(BUILD)/$*.log)"

fuzz:
	@etc/packages install build fuzz
	@$(PYTHON) test/fuzz/seeds.py build/fuzz/corpus
	@$(SUBMAKE) BUILD=build/fuzz CC=clang-22 CFLAGS='$(SANITIZERS) -fsanitize=fuzzer-no-link' \
		$(FUZZERS:%=run-fuzzer-%)

BENCH := PYTHONPATH=test/support:src/python
bench: bench-stack bench-promises bench-tracker bench-vars bench-vars_scaling bench-interfaces bench-measuring bench-isolation bench-boards bench-slow_link bench-loader bench-exec bench-client bench-reference
bench-interfaces: $(BUILD)/test/bench/library

$(BUILD)/test/bench/%: $(BUILD)/obj/test/bench/%.o $(BUILD)/librpcstack.so
	@mkdir -p $(@D)
	$(LINK) -o $@ $< -L$(BUILD) -lrpcstack -Wl,-rpath,$(abspath $(BUILD))

bench-%: test-tools
	@$(BENCH) $(VENV)/bin/python test/bench/$*.py && echo

bench-vars: all
	@etc/packages install peers
	@$(BENCH) unshare -rn sh -c 'ip link set lo up && exec /usr/bin/python3 test/bench/vars.py'

test-slurm: test-tools
	@etc/packages install slurm
	test/slurm.sh $(VENV)/bin/python
