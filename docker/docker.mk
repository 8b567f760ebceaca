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

$(BUILD)/ddp-image.tar: docker/ddp.Dockerfile docs/examples/ddp.py | system-packages frameworks
	@docker/build.sh $< localhost/reknit-ddp:dev $@ \
		--build-context frameworks=$$(realpath $(FRAMEWORKS))

# Files' times cannot tell that the base is another one; the builder's own cache can.
ifdef BASE_IMAGE
.PHONY: $(BUILD)/reknit-image.tar $(BUILD)/digits-image.tar $(BUILD)/ddp-image.tar
endif
