# make deb            a Debian package in build/, which coexists with libdapl2
# make test-dat-info  dat-info, on shm, tcp and verbs, and the log
# make test-install   a fresh clone's installation, pkg-config, uninstall and the package

EXTRA_TESTS += test-dat-info test-install

DAT_INFO_MOCKS := $(addprefix build/dat-info/,faults.so provider1.so provider2.so)

.PHONY: deb package-deps test-dat-info test-install

package-deps:
	@scripts/install-deps package

deb: all package-deps
	+@packaging/build-deb "$(VERSION)" "$(or $(DEB_DIR),build)" $(MAKE) -s -o all

build/dat-info/faults.so: tests/dat-info/faults.c
	@mkdir -p $(@D)
	@$(C_PROGRAM) -shared -fPIC

build/dat-info/provider%.so: abi/tests/mock_provider.c abi/tests/abi_test.h
	@mkdir -p $(@D)
	@$(C_PROGRAM) -O0 -shared -fPIC -Iinclude -DDAT$*

test-dat-info: test-deps stage build/examples/hello $(DAT_INFO_MOCKS)
	@tests/tally 'tests/dat-info/run host' 'tests/dat-info/logging shm' 'tests/dat-info/logging tcp' \
		$(if $(filter verbs,$(TRANSPORTS)),'tests/dat-info/run verbs')

test-install: test-deps package-deps stage
	+@CARGO_TARGET_DIR="$(abspath $(CARGO_TARGET_DIR))" tests/install/run
