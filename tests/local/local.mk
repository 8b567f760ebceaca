# Whole jobs of real processes. `make test-local PYTEST_FLAGS='-k leader'` runs some of them.
CONTROLLED_TRAINERS := $(BUILD)/tests/trainer $(BUILD)/tests/mixed_trainer \
	$(BUILD)/tests/threaded_trainer $(BUILD)/tests/drifting_trainer

$(BUILD)/tests/trainer: $(call objects,tests/trainers/c/trainer.c)
$(BUILD)/tests/mixed_trainer: $(call objects,tests/trainers/c/mixed_trainer.c)
$(BUILD)/tests/threaded_trainer: $(call objects,tests/trainers/c/threaded_trainer.c)
$(BUILD)/tests/drifting_trainer: $(call objects,tests/trainers/c/drifting_trainer.c)
$(CONTROLLED_TRAINERS): $(call objects,tests/trainers/c/controls.c) $(BUILD)/lib/libreknit.so
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $(filter %.o,$^) -L$(BUILD)/lib -lreknit -Wl,-rpath,'$$ORIGIN/../lib' -o $@

PRELOADS := $(BUILD)/tests/hung_disk.so $(BUILD)/tests/no_pidfd.so

$(PRELOADS): $(BUILD)/tests/%.so: tests/support/%.c
	@mkdir -p $(@D)
	@echo "  CC  $<"
	@$(CC) $(SOURCE_FLAGS) $(WARNINGS) -shared -fPIC $< -o $@

.PHONY: test-local demo
test-local: all $(CONTROLLED_TRAINERS) $(PRELOADS) $(if $(THOROUGH),$(BUCKET_TOOLS)) venv
	$(TEST_ENV) $(PYTHON) -m pytest -q -p no:cacheprovider -n 3 tests/local \
		$(PYTEST_SELECTION) $(PYTEST_FLAGS)

demo: all venv-examples
	@$(TEST_ENV) $(PYTHON) tests/tools/demo.py
