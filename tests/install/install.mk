.PHONY: test-install
test-install: all dist venv
	REKNIT_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest -q -p no:cacheprovider tests/install \
		$(PYTEST_SELECTION) $(PYTEST_FLAGS)
