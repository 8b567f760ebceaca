# Jobs with faults, with the daemon, libreknit and the trainers built for ThreadSanitizer.
TSAN := $(BUILD)/tsan
# It cannot model fences, which here order only what two processes share.
TSAN_FLAGS := -O1 -g -fsanitize=thread $(if $(findstring clang,$(CC)),,-Wno-tsan)
TSAN_TESTS := api/test_threads.py 'recovery/test_losses.py::test_the_leader_is_killed[3]' \
	'recovery/test_resizing.py::test_the_call_in_flight_is_finished_by_the_rest[0]' \
	preemption/test_handover.py::test_two_hand_over_at_once \
	disk/test_checkpoint_dir.py::test_all_workers_are_killed

# Reports go to files, as a job outlives the failure of any one process. reknit-exec is static,
# which ThreadSanitizer cannot be, and has one thread.
.PHONY: test-tsan
test-tsan: $(BUILD)/bin/reknit-exec venv
	@$(MAKE) --no-print-directory BUILD=$(TSAN) CFLAGS='$(TSAN_FLAGS)' $(TSAN)/bin/reknit \
		$(TSAN)/tests/trainer $(TSAN)/tests/threaded_trainer
	@cp -f $< $(TSAN)/bin/
	@rm -rf $(TSAN)/reports && mkdir $(TSAN)/reports
	REKNIT_BUILD=$(abspath $(TSAN)) TSAN_OPTIONS=log_path=$(abspath $(TSAN))/reports/process \
		$(PYTHON) -m pytest -q -p no:cacheprovider $(addprefix tests/local/,$(TSAN_TESTS)) \
		$(PYTEST_FLAGS); status=$$?; ! grep -rh '' $(TSAN)/reports && exit $$status
