# `make` builds the programs and the library. Each part's rules are in the .mk file beside it.
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:

BUILD ?= build
CFLAGS ?= -O2 -g
PACKAGES := libcurl libcjson libwebsockets openssl libxxhash

WARNINGS := -Wall -Wextra -Werror -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes \
	-Wformat=2 -Wno-format-truncation -Wvla $(if $(findstring clang,$(CC)),-Wno-unknown-warning-option)
SOURCE_FLAGS := -std=c11 -D_GNU_SOURCE -Isidecar -Isidecar/include -Ioperator-hooks -Itests
# Contraction is off because a fused multiply-add would make the bits depend on the processor.
COMPILE = $(CC) $(SOURCE_FLAGS) $(WARNINGS) -pthread -fPIC -fvisibility=hidden -ffp-contract=off \
	-ffunction-sections -fdata-sections -fstack-protector-strong -MMD -MP $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) -pthread $(CFLAGS) $(LDFLAGS) -Wl,--as-needed,--gc-sections,-z,relro,-z,now
LIBS = $(shell pkg-config --libs $(PACKAGES)) -lm
SANITIZE := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
sanitized = $(patsubst %.c,$(BUILD)/sanitized/%.o,$(1))

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "  CC  $<"
	@$(COMPILE) -c $< -o $@

$(BUILD)/sanitized/%.o: %.c
	@mkdir -p $(@D)
	@echo "  CC  $< (sanitized)"
	@$(COMPILE) $(SANITIZE) -c $< -o $@

# All of the sidecar but its entry points. A program takes from it only what it uses.
CORE_SOURCES := $(filter-out sidecar/cli/% sidecar/client/% sidecar/exec/% sidecar/python/%, \
	$(wildcard sidecar/*/*.c sidecar/*/*/*.c))
CORE := $(BUILD)/obj/core.a
SANITIZED_CORE := $(BUILD)/sanitized/core.a

$(CORE): $(call objects,$(CORE_SOURCES))
$(SANITIZED_CORE): $(call sanitized,$(CORE_SOURCES))
$(CORE) $(SANITIZED_CORE):
	@rm -f $@
	@$(AR) qcs $@ $^

.PHONY: all clean
all:

clean:
	rm -rf $(BUILD)

include $(wildcard sidecar/*/*.mk operator-hooks/*.mk docker/*.mk tests/*.mk tests/*/*.mk)
-include $(shell find $(BUILD)/obj $(BUILD)/sanitized -name '*.d' 2>/dev/null)
