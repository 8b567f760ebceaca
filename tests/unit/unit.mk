# Criterion tests under ASan and UBSan: one program for each folder here. `make test-unit-base` runs
# one. A folder that tests code outside the core adds those objects to its program's prerequisites.
UNIT_SUITES := $(notdir $(patsubst %/,%,$(wildcard tests/unit/*/)))

define unit_suite
$(BUILD)/tests/unit-$(1): $(call sanitized,$(wildcard tests/unit/$(1)/*.c)) $(SANITIZED_CORE)
	@mkdir -p $$(@D)
	@$$(LINK) -Wl,--no-gc-sections $$(SANITIZE) $$(filter %.o,$$^) $$(SANITIZED_CORE) $$(LIBS) -lcriterion -o $$@

.PHONY: test-unit-$(1)
test-unit-$(1): $(BUILD)/tests/unit-$(1)
	ASAN_OPTIONS=abort_on_error=1 $$< --jobs 2
endef
$(foreach suite,$(UNIT_SUITES),$(eval $(call unit_suite,$(suite))))
$(BUILD)/tests/unit-shm: $(call sanitized,sidecar/client/live/chunk_checksum.c)

.PHONY: test-unit
test-unit: $(UNIT_SUITES:%=test-unit-%)
