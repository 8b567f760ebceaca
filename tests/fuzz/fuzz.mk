# `make test-fuzz` runs each target briefly from a fixed seed. `make fuzz` runs each for
# FUZZ_SECONDS, and keeps its corpus. Both take FUZZ_TARGETS='roster watch'.
FUZZ_CC ?= clang
FUZZ_RUNS ?= 3000
FUZZ_SECONDS ?= 60
FUZZER := $(abspath $(BUILD))/tests/fuzz
FUZZ_FLAGS := -O0 -gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all

# Only the parsers are compiled again. What else they call comes from the plain build.
FUZZED_SOURCES := $(wildcard tests/fuzz/*.c sidecar/config/*.c) \
	$(addprefix sidecar/,$(addsuffix .c, \
		base/buffer base/json base/signature base/text collectives/routes disk/format disk/input \
		disk/manifest disk/names kube/client kube/http kube/watch messages/sending \
		nccl/coordinator nccl/own_vote nccl/world_call \
		net/data/frame net/data/handshake net/data/receiver notices/aws \
		notices/azure notices/gcp notices/metadata protocol/membership/control_codec \
		protocol/roster_changes roster/codec roster/pod_set roster/pod_view shm/channel trainer/nccl_command \
		trainer/session)) \
	$(addprefix operator-hooks/,$(addsuffix .c,common/backoff_limit common/edit common/pod common/proposal \
		webhook/admission webhook/inject webhook/resources webhook/storage webhook/template))
FUZZED_OBJECTS := $(FUZZED_SOURCES:%.c=$(BUILD)/fuzzed/%.o)
FUZZ_PLAIN := $(filter-out %/main.c $(FUZZED_SOURCES),$(OPERATOR_SOURCES)) \
	tests/unit/operator/fixed_ring.c

$(BUILD)/fuzzed/%.o: %.c | system-packages
	@mkdir -p $(@D)
	@echo "  CC  $< (fuzzed)"
	@$(FUZZ_CC) $(SOURCE_FLAGS) $(WARNINGS) -Wno-unknown-warning-option $(FUZZ_FLAGS) -MMD -MP -c $< -o $@

$(FUZZER): $(FUZZED_OBJECTS) $(call objects,$(FUZZ_PLAIN)) $(CORE)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(FUZZ_CC) $(FUZZ_FLAGS) -pthread $^ $(LIBS) -o $@

.PHONY: test-fuzz fuzz
test-fuzz fuzz: $(FUZZER) venv-examples $(VENV)/fuzz.installed

test-fuzz:
	@rm -rf $(BUILD)/fuzz/brief
	@tests/fuzz/run.sh $(FUZZER) $(PYTHON) $(abspath $(BUILD))/fuzz/brief '$(FUZZ_TARGETS)' \
		-seed=1 -runs=$(FUZZ_RUNS)

fuzz:
	@tests/fuzz/run.sh $(FUZZER) $(PYTHON) $(abspath $(BUILD))/fuzz/long '$(FUZZ_TARGETS)' \
		-max_total_time=$(FUZZ_SECONDS)

-include $(wildcard $(FUZZED_OBJECTS:.o=.d))
