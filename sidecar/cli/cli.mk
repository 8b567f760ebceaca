CLI_SOURCES := $(wildcard sidecar/cli/*.c)
SUPPLIED_PYTHON := $(addprefix $(BUILD)/lib/reknit-python/,reknit sitecustomize.py on-path)

$(BUILD)/bin/reknit: $(call objects,$(CLI_SOURCES)) $(CORE) | $(SUPPLIED_PYTHON)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $^ $(LIBS) -o $@

# What the sidecar gives to a trainer's Python. Links, so that an edit needs no build.
$(SUPPLIED_PYTHON):
	@mkdir -p $(@D)
	@ln -sfnr sidecar/python/$(if $(filter reknit,$(@F)),,startup/)$(@F) $@

all: $(BUILD)/bin/reknit $(SUPPLIED_PYTHON)
