# The headers, exported symbols, registry and dat.conf of the staged tree.
.PHONY: test-abi
EXTRA_TESTS += test-abi

test-abi: stage check-headers
	abi/tests/run "$(STAGE)"
