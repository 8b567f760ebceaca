# Benchmarks print figures, and are no part of `make test`.
.PHONY: bench-pauses
bench-pauses: all venv-examples
	@REKNIT_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath sidecar/python):$(abspath tests/local) \
		$(PYTHON) tests/bench/pauses.py
