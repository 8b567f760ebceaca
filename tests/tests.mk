# Suites that run real processes go one after another, even under -j, as each can use all of the
# cores. They also wait a good deal, and the suites that only compute run in those gaps.
PROCESS_SUITES := test-unit test-local test-install test-soak test-gpu-doubles test-gpu-torch test-frameworks test-releases test-cluster
COMPUTING_SUITES := lint test-sim test-fuzz

PROCESS_SUITES += $(if $(THOROUGH),test-tsan test-arm)

TEST_ENV = REKNIT_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath sidecar/python):$(abspath tests)
PYTEST_SELECTION = $(if $(THOROUGH),,-m 'not thorough')

.PHONY: test test-all
test-all:
	@$(MAKE) --no-print-directory test THOROUGH=1

test: all $(SANITIZED_CORE) venv $(LINT_TOOLS) $(TOOLS)/bin/helm $(FRAMEWORKS_PYTHON)
	@MAKE='$(MAKE)' tests/tools/suites.sh $(BUILD)/computing.log '$(COMPUTING_SUITES)' '$(PROCESS_SUITES)'
