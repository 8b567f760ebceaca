# The protocol in a simulated cluster. See docs/internals/simulator.md.
SIM_SOURCES := $(wildcard tests/sim/*.c sidecar/base/*.c sidecar/protocol/*.c \
	sidecar/protocol/*/*.c)
SIM_SEEDS ?= 10000
# A mutation's run ends at its first failure, so only one that is rarely caught takes many.
MUTATION_SEEDS ?= 100000

$(BUILD)/tests/sim: $(call objects,$(SIM_SOURCES))
	@mkdir -p $(@D)
	@$(LINK) $^ $(LIBS) -o $@

$(BUILD)/tests/sim-sanitized: $(call sanitized,$(SIM_SOURCES))
	@mkdir -p $(@D)
	@$(LINK) $(SANITIZE) $^ $(LIBS) -o $@

.PHONY: test-sim test-sim-seeds test-sim-sanitized test-sim-mutations test-sim-costs
test-sim: test-sim-seeds test-sim-sanitized test-sim-mutations test-sim-costs

test-sim-costs: $(BUILD)/bench/swarm
	tests/sim/costs.sh $<

test-sim-seeds: $(BUILD)/tests/sim
	$< --count $(SIM_SEEDS) --coverage

test-sim-sanitized: $(BUILD)/tests/sim-sanitized
	ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1 $< --seed 1000001 --count 300

test-sim-mutations: $(call objects,$(SIM_SOURCES)) $(BUILD)/tests/sim
	@COMPILE="$(CC) $(SOURCE_FLAGS) -O1" LIBS="$(LIBS)" SEEDS=$(MUTATION_SEEDS) \
		SIM=$(BUILD)/tests/sim tests/sim/mutations.sh $(filter %.o,$^)
