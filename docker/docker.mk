# Container images, saved as archives. BASE_IMAGE=NAME chooses what they are built on.
source_files = $(shell find $(1) \( -name build -o -name __pycache__ -o -name '*.egg-info' \) -prune \
	-o -type f -print)

.PHONY: image digits-image ddp-image
image: $(BUILD)/reknit-image.tar
digits-image: $(BUILD)/digits-image.tar
ddp-image: $(BUILD)/ddp-image.tar

$(BUILD)/reknit-image.tar: docker/Dockerfile docker/collect-runtime.sh Makefile \
		$(call source_files,sidecar operator-hooks) | system-packages
	@docker/build.sh $< localhost/reknit:dev $@

$(BUILD)/digits-image.tar: docker/digits.Dockerfile docs/examples/digits.py \
		$(call source_files,sidecar/python) | system-packages
	@docker/build.sh $< localhost/reknit-digits:dev $@

.PHONY: distilgpt2
distilgpt2: frameworks
	@$(FRAMEWORKS_PYTHON) -m huggingface_hub.cli.hf download --quiet --cache-dir $(TOOLS)/models \
		distilbert/distilgpt2 config.json generation_config.json model.safetensors \
		tokenizer.json tokenizer_config.json

$(BUILD)/ddp-image.tar: docker/ddp.Dockerfile $(addprefix docs/examples/,ddp.py distilgpt2.py finetune.py) \
		| system-packages distilgpt2
	@docker/build.sh $< localhost/reknit-ddp:dev $@ \
		--build-context frameworks=$$(realpath $(FRAMEWORKS)) \
		--build-context models=$$(realpath $(TOOLS)/models)

# Files' times cannot tell that the base is another one; the builder's own cache can.
ifdef BASE_IMAGE
.PHONY: $(BUILD)/reknit-image.tar $(BUILD)/digits-image.tar $(BUILD)/ddp-image.tar
endif
