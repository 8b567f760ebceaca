# Random faults on real processes. `make soak SOAK_FLAGS='--seed 7'` repeats a sequence of them.
$(BUILD)/tests/soak_trainer: $(call objects,tests/trainers/c/soak_trainer.c) $(BUILD)/lib/libreknit.so
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $< -L$(BUILD)/lib -lreknit -Wl,-rpath,'$$ORIGIN/../lib' -o $@

SOAK = $(TEST_ENV) $(PYTHON) tests/soak/soak.py

.PHONY: soak test-soak
soak test-soak: all $(BUILD)/tests/soak_trainer $(BUILD)/tests/hung_disk.so venv

soak:
	$(SOAK) --faults 1000 $(SOAK_FLAGS)
	$(SOAK) --faults 1000 --live $(SOAK_FLAGS)
	$(SOAK) --faults 100 --processes 2 $(SOAK_FLAGS)
	$(SOAK) --faults 100 --processes 2 --live $(SOAK_FLAGS)
	$(SOAK) --faults 200 --elastic $(SOAK_FLAGS)

test-soak:
	$(SOAK) --faults 50 $(SOAK_FLAGS)
	$(SOAK) --faults 30 --live $(SOAK_FLAGS)
	$(SOAK) --faults 20 --elastic $(SOAK_FLAGS)
