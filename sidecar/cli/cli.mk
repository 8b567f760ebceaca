EXEC_ONLY := sidecar/cli/exec.c sidecar/cli/launcher.c sidecar/cli/leftovers.c
CLI_SOURCES := $(filter-out $(EXEC_ONLY),$(wildcard sidecar/cli/*.c))
EXEC_SOURCES := $(EXEC_ONLY) sidecar/cli/notice.c sidecar/cli/process.c \
	sidecar/config/values.c sidecar/shm/channel.c \
	$(filter-out %/json.c,$(wildcard sidecar/base/*.c))

$(BUILD)/bin/reknit: $(call objects,$(CLI_SOURCES)) $(CORE)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $^ $(LIBS) -o $@

# Static, because it runs in the trainer's image, whatever C library that has.
$(BUILD)/bin/reknit-exec: $(call objects,$(EXEC_SOURCES))
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) -static $^ -o $@

all: $(BUILD)/bin/reknit $(BUILD)/bin/reknit-exec
