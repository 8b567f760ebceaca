EXEC_SOURCES := $(wildcard sidecar/exec/*.c) sidecar/cli/notice.c sidecar/cli/process.c \
	sidecar/cli/nccl_files.c sidecar/config/values.c sidecar/shm/channel.c \
	$(filter-out %/json.c,$(wildcard sidecar/base/*.c))

# Static, because it runs in the trainer's image, whatever C library that has.
$(BUILD)/bin/reknit-exec: $(call objects,$(EXEC_SOURCES))
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) -static $^ -o $@

all: $(BUILD)/bin/reknit-exec
