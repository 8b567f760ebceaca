OPERATOR_SOURCES := $(wildcard operator-hooks/*.c operator-hooks/*/*.c)

$(BUILD)/bin/reknit-operator: $(call objects,$(OPERATOR_SOURCES)) $(CORE)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $^ $(LIBS) -o $@

all: $(BUILD)/bin/reknit-operator

$(BUILD)/tests/unit-operator: $(call sanitized,$(filter-out %/main.c,$(OPERATOR_SOURCES)) \
	tests/unit/kube/scripted_api.c)
