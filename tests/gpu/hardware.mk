# The GPU tests on a real GPU, here or from a bundle; and reknit.torch against the doubles.
# GPU_PYTHON must have NumPy, and torch with CUDA.
GPU_PYTHON ?= python3
GPU_BUNDLE := $(BUILD)/reknit-gpu-bundle.tar.gz
PORTABLE_PYTEST := $(BUILD)/pytest/installed
RELOCATABLE := $(BUILD)/tests/relocatable/reknit

$(PORTABLE_PYTEST): tests/dependencies/bundle.txt $(VENV)/pyvenv.cfg
	@rm -rf $(@D)
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --target $(@D) \
		--only-binary :all: --platform any --python-version 3.10 -r $<
	@touch $@

# An RPATH, unlike a RUNPATH, also serves the libraries' libraries. LD_LIBRARY_PATH would reach the
# trainers, whose torch may need another OpenSSL or zlib.
$(RELOCATABLE): $(call objects,$(CLI_SOURCES)) $(CORE)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $^ $(LIBS) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/../lib/system' -o $@

.PHONY: test-gpu gpu-bundle test-gpu-torch
test-gpu: all $(PORTABLE_PYTEST)
	REKNIT_BUILD=$(abspath $(BUILD)) $(GPU_PYTHON) tests/gpu/run_on_gpu.py $(PYTEST_FLAGS)

gpu-bundle: all $(PORTABLE_PYTEST) $(RELOCATABLE) $(if $(HAS_TOOLKIT),$(DOUBLES))
	@tests/gpu/bundle.sh $(BUILD) $(GPU_BUNDLE) $(if $(HAS_TOOLKIT),tests/doubles)

ifdef HAS_TOOLKIT
test-gpu-torch: all $(DOUBLES) $(FRAMEWORKS_PYTHON)
	$(TEST_ENV) $(FRAMEWORKS_PYTHON) -m pytest -q -p no:cacheprovider tests/gpu/test_torch_cuda.py \
		$(PYTEST_SELECTION) $(PYTEST_FLAGS)
else
test-gpu-torch: no-toolkit
	@test -z "$(CI)"
endif
