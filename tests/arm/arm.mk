# The kernels, built for arm64 with NEON and run under QEMU, must give this processor's bits.
ARM := $(BUILD)/arm

$(BUILD)/tests/kernel_digest: $(call objects,tests/arm/kernel_digest.c \
		sidecar/collectives/kernels.c $(wildcard sidecar/base/*.c))
	@mkdir -p $(@D)
	@$(LINK) $^ -lm -o $@

.PHONY: test-arm
test-arm: $(BUILD)/tests/kernel_digest
	@$(MAKE) --no-print-directory BUILD=$(ARM) CC=aarch64-linux-gnu-gcc LDFLAGS=-static \
		-o system-packages $(ARM)/tests/kernel_digest
	$< >$(ARM)/here.txt
	qemu-aarch64 $(ARM)/tests/kernel_digest >$(ARM)/there.txt
	test -s $(ARM)/here.txt && diff $(ARM)/here.txt $(ARM)/there.txt
	@echo "$$(wc -l <$(ARM)/here.txt) pairs of type and operator give the same bits on arm64."
