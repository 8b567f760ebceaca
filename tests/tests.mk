# Every suite, one after another even under -j: each can use all of the cores by itself.
SUITES := lint test-unit test-sim test-local test-soak test-cluster

.PHONY: test
test: | system-packages
	@set -e; for suite in $(SUITES); do \
		echo "== make $$suite"; \
		start=$$(date +%s); \
		$(MAKE) --no-print-directory $$suite; \
		echo "== make $$suite took $$(($$(date +%s) - start)) s"; \
	done
