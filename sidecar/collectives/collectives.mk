# -O2 leaves most loops scalar. Nothing reads the floating-point exception flags, and a compiler that
# knows so may compute both sides of a choice, as vectors must. None of these changes a result.
$(call objects,sidecar/collectives/kernels.c): COMPILE += -O3 -fno-trapping-math -funroll-loops

# Sanitizers keep loops scalar, so the kernels' tests also run against the object that ships.
$(BUILD)/tests/optimized-kernels: $(call objects,sidecar/collectives/kernels.c) \
		$(call sanitized,$(addprefix tests/unit/collectives/,kernels_test.c serial.c)) \
		$(SANITIZED_CORE)
	@mkdir -p $(@D)
	@$(LINK) $(SANITIZE) -Wl,--no-gc-sections $^ -lm -lcriterion -o $@

.PHONY: test-optimized-kernels
test-optimized-kernels: $(BUILD)/tests/optimized-kernels
	ASAN_OPTIONS=abort_on_error=1 $< --jobs 2

test-unit-collectives: test-optimized-kernels
