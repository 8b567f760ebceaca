# `make lint` checks every file, tests too; `make format` rewrites the ones that a formatter would.
find_files = $(shell find .ci docker docs operator-hooks sidecar tests -name build -prune -o \
	-type f \( $(1) \) -print 2>/dev/null | sort)
LINT_C = $(call find_files,-name '*.[ch]')
LINT_SHELL = $(call find_files,-name '*.sh' -o -path .ci/run -o -path '*/on-path/python')
LINT_TYPED = $(call find_files,-name '*.py' \( -path 'sidecar/*' -o -path 'docs/*' \))
# Only `make bench` installs the headers of Open MPI.
TIDY_STAMPS := $(patsubst %.c,$(BUILD)/tidy/%.ok,$(call find_files,-name '*.c' ! -name over_mpi.c))

.PHONY: lint lint-format lint-layers lint-tidy lint-python lint-shell lint-helm format
lint: lint-layers lint-format lint-python lint-shell lint-helm lint-tidy

lint-layers:
	tests/tools/layers.sh

lint-format: $(LINT_TOOLS)
	@echo "  clang-format"
	@$(VENV)/bin/clang-format --dry-run --Werror $(LINT_C)

lint-python: $(LINT_TOOLS) $(FRAMEWORKS_PYTHON)
	$(VENV)/bin/ruff check --quiet .
	$(VENV)/bin/ruff format --quiet --diff .
	$(VENV)/bin/mypy --cache-dir $(BUILD)/mypy --python-executable $(FRAMEWORKS_PYTHON) $(LINT_TYPED)

lint-shell: | system-packages
	shellcheck $(LINT_SHELL)

lint-helm: $(TOOLS)/bin/helm
	$< lint --strict --quiet helm/reknit
	$< lint --strict --quiet helm/reknit --set podMonitor.enabled=true,dashboard.enabled=true

# clang-tidy is the slow one, so it takes every core even when make was given no -j.
lint-tidy: $(LINT_TOOLS)
	@$(MAKE) --no-print-directory --keep-going --output-sync \
		$(if $(filter -j%,$(MAKEFLAGS)),,-j$$(nproc)) tidy-stamps

.PHONY: tidy-stamps
tidy-stamps: $(TIDY_STAMPS)
	@:

$(BUILD)/tidy/%.ok: %.c .clang-tidy $(LINT_TOOLS)
	@mkdir -p $(@D)
	@echo "  clang-tidy  $<"
	@$(CC) $(SOURCE_FLAGS) -MM -MP -MT $@ -MF $(@:.ok=.d) $<
	@$(VENV)/bin/clang-tidy --quiet $< -- $(SOURCE_FLAGS) -fno-caret-diagnostics
	@touch $@

format: $(LINT_TOOLS)
	@$(VENV)/bin/clang-format -i $(LINT_C)
	$(VENV)/bin/ruff check --quiet --select I --fix .
	$(VENV)/bin/ruff format --quiet .

-include $(wildcard $(TIDY_STAMPS:.ok=.d))
