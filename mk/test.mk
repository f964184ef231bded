# make demo                  a C server and client over shared memory
# make test                  everything that needs no download; or one of its parts:
#                            test-rust, test-shm, test-tcp, test-verbs
# make dtest DTEST=dtest.c   your copy of the 2005 dtest.c, on each transport
# make test-mpi              Intel MPI 2018, which is downloaded into ~/.cache/udapl
# make lint                  rustfmt, clippy, shellcheck, and whether include/ is stale
# TRANSPORTS="shm tcp" narrows test, dtest and test-mpi.

TRANSPORTS ?= shm tcp $(if $(WITHOUT_VERBS),,verbs)
BUILD_DEPS := build-deps
FEATURE_FLAGS := $(if $(WITHOUT_VERBS),--no-default-features)
TRANSPORT_TESTS := test-shm test-tcp test-verbs

.PHONY: build-deps test-deps mpi-deps examples mpi-programs demo test test-rust $(TRANSPORT_TESTS) \
	dtest test-mpi lint

build-deps:
	@scripts/install-deps build $(if $(WITHOUT_VERBS),,verbs)

test-deps mpi-deps: %-deps: build-deps
	@scripts/install-deps $*

# Programs of ours that use DAT 2.0. They find the library through LD_LIBRARY_PATH.
C_PROGRAM = $(CC) -std=gnu11 -O2 -g -Wall -Wextra -Werror $(CFLAGS) $< -o $@
DAT2_PROGRAM = $(C_PROGRAM) -I"$(STAGE)/include" -L"$(STAGE)/lib" -ldat2 -pthread
DAT2_INPUTS := examples/example.h $(wildcard include/dat2/*.h)

examples: $(patsubst %.c,build/%,$(wildcard examples/*.c))

build/examples/%: examples/%.c $(DAT2_INPUTS) | stage
	@mkdir -p $(@D)
	@$(DAT2_PROGRAM)

demo: build/examples/demo
	@tests/demo

each_target = tests/tally $(foreach target,$(1),'$(MAKE) -s $(target)')
each_transport = tests/tally $(foreach transport,$(TRANSPORTS),'$(1) $(transport)')

test: test-deps stage
	@$(if $(filter verbs,$(TRANSPORTS)),,echo "NOT TESTED: the verbs transport")
	+@$(call each_target,test-rust $(addprefix test-,$(TRANSPORTS)) $(EXTRA_TESTS))

test-rust: build-deps
	@$(CARGO) test --locked --workspace --profile checked --no-fail-fast --quiet \
		--target-dir $(CARGO_TARGET_DIR) $(FEATURE_FLAGS)

$(TRANSPORT_TESTS): test-%: test-deps examples c-tests-build
	@tests/transport $*

# The program is not ours and predates today's warnings, some of which newer compilers make errors.
dtest: stage
	@[ -f "$(DTEST)" ] || { echo "usage: make dtest DTEST=path/to/dtest.c"; exit 2; }
	@mkdir -p build/legacy
	$(CC) -std=gnu99 -w "$(DTEST)" -DDAPL_PROVIDER='"IB1"' -I"$(STAGE)/include" -L"$(STAGE)/lib" -ldat -o build/legacy/dtest
	@$(call each_transport,tests/legacy-dtest)

# Intel's wheel has no mpi.h; MPICH's has the same ABI.
MPI_PROGRAM = $(C_PROGRAM) -isystem /usr/include/$$($(CC) -print-multiarch)/mpich \
	build/mpi/impi/lib/libmpi.so.12 -Wl,-rpath,'$$ORIGIN/../mpi/impi/lib'

mpi-programs: build/mpi/mpi_check build/mpi/strtok.so

build/mpi/impi: | mpi-deps
	@mkdir -p $(@D)
	tests/mpi/fetch $@

build/mpi/mpi_check: tests/mpi/mpi_check.c | build/mpi/impi
	@$(MPI_PROGRAM)

build/mpi/strtok.so: tests/mpi/strtok.c | build/mpi/impi
	@$(C_PROGRAM) -shared -fPIC

test-mpi: stage mpi-programs
	@$(call each_transport,tests/mpi/run)

SHELL_SCRIPTS = $(shell find . \( -name target -o -name build -o -name .git \) -prune -o -type f \
	\( -perm -u+x -o -name '*.sh' \) -print0 | xargs -0 grep -lE '^(\#!/.*sh$$|\# shellcheck shell)')
LINT_FLAGS = --locked --workspace --all-targets --target-dir $(CARGO_TARGET_DIR)

lint: build-deps check-headers
	@scripts/install-deps lint
	$(CARGO) fmt --all --check
	$(CARGO) check $(LINT_FLAGS) $(FEATURE_FLAGS)
	$(CARGO) clippy $(LINT_FLAGS) $(FEATURE_FLAGS) -- -D warnings
	$(CARGO) clippy $(LINT_FLAGS) --no-default-features -- -D warnings
	shellcheck -x $(SHELL_SCRIPTS)
