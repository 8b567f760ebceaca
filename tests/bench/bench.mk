# Benchmarks print figures, and are no part of `make test`. See docs/internals/benchmarks.md.
BENCH := $(BUILD)/bench
TORCHFT := $(TOOLS)/torchft
BENCH_PROGRAMS := $(addprefix $(BENCH)/,over_reknit over_tcp over_mpi stepper swarm wide_swarm)
WITH_LIBRARY = -L$(BUILD)/lib -lreknit -Wl,-rpath,$(abspath $(BUILD))/lib

SWARM_LIBS = -Wl,--wrap=rk_roster_copy $(LIBS)

# The bare ring's sums must be vectorised, as any tuned transport's are.
$(call objects,tests/bench/over_tcp.c): CFLAGS += -O3
$(call objects,tests/bench/over_mpi.c): CPPFLAGS += $$(pkg-config --cflags ompi-c)

$(BENCH)/over_reknit $(BENCH)/stepper: BENCH_LIBS = $(WITH_LIBRARY)
$(BENCH)/over_reknit $(BENCH)/stepper: | $(BUILD)/lib/libreknit.so
$(BENCH)/over_mpi: BENCH_LIBS = $$(pkg-config --libs ompi-c)
$(BENCH)/over_%: $(call objects,tests/bench/over_%.c tests/bench/timing.c)
	@mkdir -p $(@D)
	@$(LINK) $^ $(BENCH_LIBS) -o $@

$(BENCH)/swarm: BENCH_LIBS = $(SWARM_LIBS)
$(BENCH)/swarm: $(call objects,tests/sim/world.c) $(CORE)
$(BENCH)/stepper $(BENCH)/swarm: $(BENCH)/%: $(BUILD)/obj/tests/bench/%.o
	@mkdir -p $(@D)
	@$(LINK) $^ $(BENCH_LIBS) -o $@

# The same sources, with room for more workers than the product allows. Shorter names make a roster
# a third of the size, and each member still makes its own copy of each.
WIDE := $(BENCH)/wide
$(WIDE)/base/signature.h $(WIDE)/protocol/roster.h: $(WIDE)/%: sidecar/%
	@mkdir -p $(@D)
	@sed -E 's/(RK_MAX_WORKERS =) [0-9]+/\1 10240/; s/(RK_NAME_SIZE =) [0-9]+/\1 32/' $< >$@

$(BENCH)/wide_swarm: tests/bench/swarm.c tests/sim/world.c $(WIDE)/base/signature.h \
		$(WIDE)/protocol/roster.h $(wildcard sidecar/base/*.[ch] sidecar/protocol/*.[ch] \
		sidecar/protocol/*/*.[ch])
	@echo "  CC  $@"
	@$(LINK) -iquote $(WIDE) $(SOURCE_FLAGS) $(WARNINGS) $(filter %.c,$^) $(SWARM_LIBS) -o $@

# Without its own dependencies, which would be a second torch and too new an OpenTelemetry.
$(TORCHFT)/installed: $(FRAMEWORKS_PYTHON)
	@echo "Installing torchft with pip"
	@$< -m pip install --quiet --root-user-action=ignore --upgrade --target $(@D) \
		'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
	@$< -m pip install --quiet --root-user-action=ignore --upgrade --target $(@D) --no-deps torchft==0.2.0
	@touch $@

.PHONY: bench bench-pauses
bench: all $(BENCH_PROGRAMS) $(VENV)/bench.installed $(TORCHFT)/installed $(TOOLS)/bin/kubelet distilgpt2
	@$(TEST_ENV) tests/bench/isolate.sh $(PYTHON) tests/bench/bench.py \
		$(if $(QUICK),--quick) $(BENCH_FLAGS) $(PARTS)

bench-pauses: all venv-examples
	@$(TEST_ENV) $(PYTHON) tests/bench/pauses.py
