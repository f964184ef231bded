# make test-iwarp    the tcp transport against a mock peer, across network namespaces, and under tshark

.PHONY: test-iwarp
EXTRA_TESTS += test-iwarp

build/iwarp/%: tests/iwarp/%.c examples/example.h $(wildcard tests/iwarp/*.h include/dat2/*.h) | stage
	@mkdir -p $(@D)
	@$(DAT2_PROGRAM) -Iexamples

test-iwarp: test-deps build/iwarp/job build/iwarp/mock
	@tests/tally tests/iwarp/peers tests/iwarp/network tests/iwarp/capture
