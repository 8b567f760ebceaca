# The GPU path against doubles of CUDA and NCCL, and its declarations against the real toolkit.
# libreknit itself needs no toolkit to build.
CUDA_HOME ?= /usr/local/cuda
CUDA_INCLUDES := $(wildcard $(CUDA_HOME)/include)
CUDA_FLAGS := $(CUDA_INCLUDES:%=-isystem %)
HAS_TOOLKIT := $(shell $(CC) $(CUDA_FLAGS) -E -include cuda.h -include nccl.h -x c /dev/null \
	>/dev/null 2>&1 && echo yes)
NO_TOOLKIT := There is no cuda.h and nccl.h in CUDA_HOME, $(CUDA_HOME). Left out: checking the GPU \
	code against them, and its tests. libreknit can still use a GPU.
DOUBLES := $(BUILD)/tests/doubles/libcuda.so.1 $(BUILD)/tests/doubles/libnccl.so.2
GPU_TORCH_TESTS := tests/gpu/test_torch_cuda.py tests/gpu/test_unchanged_scripts.py
TOOLKIT_SOURCES := $(wildcard tests/gpu/*.c tests/gpu/doubles/*.c)

$(call objects,$(TOOLKIT_SOURCES)) $(TOOLKIT_SOURCES:%.c=$(BUILD)/tidy/%.ok): \
	SOURCE_FLAGS += $(CUDA_FLAGS)

$(BUILD)/tests/doubles/libcuda.so.1: $(call objects,tests/gpu/doubles/cuda.c)
$(BUILD)/tests/doubles/libnccl.so.2: $(call objects,tests/gpu/doubles/nccl.c) $(firstword $(DOUBLES))
$(DOUBLES):
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) -shared -Wl,-soname,$(@F),--no-undefined $^ -o $@

$(BUILD)/tests/abi_check: $(call objects,tests/gpu/abi_check.c) $(wildcard sidecar/client/gpu/*)
	@mkdir -p $(@D)
	@echo "  CC  sidecar/client/gpu, against the toolkit"
	@$(CC) $(SOURCE_FLAGS) $(CUDA_FLAGS) $(WARNINGS) -DRK_NVIDIA_HEADERS -fsyntax-only $(filter %.c,$^)
	@$(LINK) $< $(addprefix -L$(CUDA_HOME)/,lib64 lib64/stubs lib lib/stubs) -lcuda -lnccl -o $@

.PHONY: test-gpu-doubles no-toolkit
no-toolkit:
	@echo "$(NO_TOOLKIT)"

ifdef HAS_TOOLKIT
test-gpu-doubles: all $(DOUBLES) $(BUILD)/tests/abi_check venv
	$(TEST_ENV) $(PYTHON) -m pytest -q -p no:cacheprovider -n 3 tests/gpu \
		$(GPU_TORCH_TESTS:%=--ignore %) $(PYTEST_SELECTION) $(PYTEST_FLAGS)
else
all: no-toolkit
$(TOOLKIT_SOURCES:%.c=$(BUILD)/tidy/%.ok): ;
# CI must not pass without them.
test-gpu-doubles: no-toolkit
	@test -z "$(CI)"
endif
