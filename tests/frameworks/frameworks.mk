# PyTorch, LightGBM and XGBoost in whole jobs. `make test-frameworks PYTEST_FLAGS='-k ddp'` runs some.
.PHONY: test-frameworks
test-frameworks: all $(FRAMEWORKS_PYTHON)
	$(TEST_ENV) $(FRAMEWORKS_PYTHON) -m pytest -q -p no:cacheprovider tests/frameworks \
		$(PYTEST_SELECTION) $(PYTEST_FLAGS)
