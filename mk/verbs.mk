# make test-verbs-devices    names, IPv6, port and device faults, on devices made in the guest

.PHONY: test-verbs-devices

ifndef WITHOUT_VERBS
EXTRA_TESTS += $(if $(filter verbs,$(TRANSPORTS)),test-verbs-devices)
endif

build/verbs/cases: tests/verbs/cases.c $(C_TESTS_HEADERS) \
		$(patsubst c-tests/%.c,$(C_TESTS)/2.0/%.o,$(wildcard c-tests/support/*.c)) | stage
	@mkdir -p $(@D)
	@$(CC) $(C_TESTS_FLAGS) -DDAT_ABI=2 $(CFLAGS) $(filter %.c %.o,$^) -o $@ \
		-Wl,--wrap=dat_ia_openv $(LDFLAGS) -L"$(STAGE)/lib" -ldat2

test-verbs-devices: test-deps stage build/verbs/cases
	@tests/verbs/run
