# Container images, saved as archives. BASE_IMAGE=NAME chooses what they are built on.
source_files = $(shell find $(1) \( -name build -o -name __pycache__ -o -name '*.egg-info' \) -prune \
	-o -type f -print)

.PHONY: image digits-image
image: $(BUILD)/reknit-image.tar
digits-image: $(BUILD)/digits-image.tar

$(BUILD)/reknit-image.tar: docker/Dockerfile docker/collect-runtime.sh Makefile \
		$(call source_files,sidecar operator-hooks) | system-packages
	@docker/build.sh $< localhost/reknit:dev $@

$(BUILD)/digits-image.tar: docker/digits.Dockerfile docs/examples/digits.py \
		$(call source_files,sidecar/python) | system-packages
	@docker/build.sh $< localhost/reknit-digits:dev $@

# Files' times cannot tell that the base is another one; the builder's own cache can.
ifdef BASE_IMAGE
.PHONY: $(BUILD)/reknit-image.tar $(BUILD)/digits-image.tar
endif
