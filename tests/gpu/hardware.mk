# The GPU tests on a real GPU, here or from a bundle; and reknit.torch against the doubles.
# GPU_PYTHON must have NumPy, transformers, accelerate, and torch with CUDA.
GPU_PYTHON ?= python3
BUNDLE_PYTHON_VERSION ?= 3.12
GPU_BUNDLE := $(BUILD)/reknit-gpu-bundle.tar.gz
PORTABLE_PYTEST := $(BUILD)/pytest/installed
PORTABLE_TRAINER := $(BUILD)/trainer-$(BUNDLE_PYTHON_VERSION)/installed
RELOCATABLE := $(BUILD)/tests/relocatable/reknit

PIP_INTO_TARGET = $(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile \
	--target $(@D) --only-binary :all:

$(PORTABLE_PYTEST): tests/dependencies/bundle.txt $(VENV)/pyvenv.cfg
	@rm -rf $(@D)
	@$(PIP_INTO_TARGET) --platform any --python-version 3.10 -r $<
	@touch $@

$(PORTABLE_TRAINER): tests/dependencies/bundle-trainer.txt $(VENV)/pyvenv.cfg
	@rm -rf $(@D)
	@$(PIP_INTO_TARGET) --python-version $(BUNDLE_PYTHON_VERSION) -r $< \
		$(foreach glibc,2014 _2_28,--platform manylinux$(glibc)_$(shell uname -m))
	@rm -r $(@D)/numpy* $(@D)/bin
	@$(PIP_INTO_TARGET) --no-deps 'accelerate==1.15.*'
	@rm -r $(@D)/bin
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

gpu-bundle: all $(PORTABLE_PYTEST) $(PORTABLE_TRAINER) $(RELOCATABLE) $(if $(HAS_TOOLKIT),$(DOUBLES))
	@tests/gpu/bundle.sh $(BUILD) $(GPU_BUNDLE) trainer-$(BUNDLE_PYTHON_VERSION) \
		$(if $(HAS_TOOLKIT),tests/doubles)

ifdef HAS_TOOLKIT
test-gpu-torch: all $(DOUBLES) $(FRAMEWORKS_PYTHON)
	$(TEST_ENV) $(FRAMEWORKS_PYTHON) -m pytest -q -p no:cacheprovider $(GPU_TORCH_TESTS) \
		$(PYTEST_SELECTION) $(PYTEST_FLAGS)
else
test-gpu-torch: no-toolkit
	@test -z "$(CI)"
endif
