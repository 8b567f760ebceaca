# The programs that the tests in hardening/ run.
HOSTILE_PROGRAMS := $(BUILD)/tests/corrupting_trainer $(BUILD)/tests/webhook

$(BUILD)/tests/corrupting_trainer: $(call objects,tests/trainers/c/corrupting_trainer.c)
$(BUILD)/tests/webhook: $(call objects,tests/support/webhook.c tests/unit/operator/fixed_ring.c \
	$(filter-out %/main.c,$(OPERATOR_SOURCES)))
$(HOSTILE_PROGRAMS): $(CORE)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $(filter %.o,$^) $(CORE) $(LIBS) -o $@

test-local: $(HOSTILE_PROGRAMS)

$(BUILD)/tests/via_relay.so: $(call objects,tests/support/via_relay.c)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) -shared $^ -o $@

test-local: $(BUILD)/tests/via_relay.so
