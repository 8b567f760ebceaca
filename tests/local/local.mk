# Whole jobs of real processes. `make test-local PYTEST_FLAGS='-k leader'` runs some of them.
$(BUILD)/tests/trainer: $(call objects,tests/local/trainer.c) $(BUILD)/lib/libreknit.so
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $< -L$(BUILD)/lib -lreknit -Wl,-rpath,'$$ORIGIN/../lib' -o $@

.PHONY: test-local demo
test-local: all $(BUILD)/tests/trainer venv
	REKNIT_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath sidecar/python) \
		$(PYTHON) -m pytest -q -p no:cacheprovider -n 3 tests/local $(PYTEST_FLAGS)

demo: all venv-examples
	@REKNIT_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath sidecar/python) \
		$(PYTHON) tests/local/demo.py
