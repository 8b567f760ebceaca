# `make install`, `make uninstall` and `make dist`. The directories under PREFIX are fixed, because
# `reknit` and reknit.pc find the other files relative to themselves.
PREFIX ?= /usr/local
INSTALLED_PROGRAMS := bin/reknit bin/reknit-exec lib/libreknit.so.0
LICENSES := LICENSES-third-party.txt
INSTALLED_DATA := include/reknit.h lib/pkgconfig/reknit.pc share/doc/reknit/$(LICENSES)
DIST := $(BUILD)/dist
DIST_TREE = reknit-$(LIBRARY_VERSION)-linux-$(shell uname -m)

# $(call install_under,DIRECTORY)
define install_under
for file in $(INSTALLED_PROGRAMS); do install -D -m 755 $(BUILD)/$$file "$(1)/$$file" || exit; done
for file in $(INSTALLED_DATA); do install -D -m 644 $(BUILD)/$$file "$(1)/$$file" || exit; done
ln -sf libreknit.so.0 "$(1)/lib/libreknit.so"
sidecar/cli/copy-python.sh "$(1)/lib"
endef

$(BUILD)/share/doc/reknit/$(LICENSES): sidecar/cli/licenses.sh $(BUILD)/bin/reknit-exec
	@mkdir -p $(@D)
	@CC='$(CC)' $< >$@

.PHONY: install uninstall dist dist-tarball dist-chart dist-wheel
install dist-tarball dist-wheel: $(addprefix $(BUILD)/,$(INSTALLED_PROGRAMS) $(INSTALLED_DATA))

install:
	$(call install_under,$(DESTDIR)$(PREFIX))

uninstall:
	for file in $(INSTALLED_PROGRAMS) $(INSTALLED_DATA) lib/libreknit.so; do \
		rm -f "$(DESTDIR)$(PREFIX)/$$file" || exit; done
	rm -rf "$(DESTDIR)$(PREFIX)/lib/reknit-python"

dist: dist-tarball dist-chart dist-wheel

dist-tarball:
	$(call install_under,$(DIST)/$(DIST_TREE))
	tar -C $(DIST) --owner=0 --group=0 -czf $(DIST)/$(DIST_TREE).tar.gz $(DIST_TREE)
	rm -r $(DIST)/$(DIST_TREE)

dist-chart: $(abspath $(BUILD))/tools/bin/helm
	$< package helm/reknit --destination $(DIST)

# The package loads its library with ctypes, so the wheel is tagged for any Python. pip builds in the
# tree that it is given, hence the copy. setuptools takes the licenses by their file's name.
WHEEL_DRAFT := $(BUILD)/wheel
dist-wheel: $(LIBRARY) venv-dist
	rm -rf $(WHEEL_DRAFT) $(DIST)/*.whl
	mkdir -p $(WHEEL_DRAFT)
	tar -C sidecar/python --exclude=build --exclude='*.egg-info' -c . | tar -C $(WHEEL_DRAFT) -x
	CC='$(CC)' sidecar/cli/licenses.sh $(BUILD)/bin/reknit >$(WHEEL_DRAFT)/$(LICENSES)
	REKNIT_PREBUILT=$(abspath $(BUILD)) $(PYTHON) -m pip wheel --quiet --disable-pip-version-check \
		--no-deps --wheel-dir $(WHEEL_DRAFT) $(abspath $(WHEEL_DRAFT))
	$(PYTHON) -m wheel tags --remove --python-tag py3 --abi-tag none $(WHEEL_DRAFT)/*.whl
	PATH="$(VENV)/bin:$$PATH" auditwheel repair --zip-compression-level 1 --wheel-dir $(DIST) \
		$(WHEEL_DRAFT)/*.whl
