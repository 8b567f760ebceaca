# libreknit, with its header and pkg-config file, laid out under $(BUILD) as they are installed.
# sidecar/python/setup.py builds the library from the same list of sources.
LIBRARY_SOURCES := $(addprefix sidecar/,$(file < sidecar/client/sources.txt))
LIBRARY_VERSION := $(shell sed -n 's/.*define REKNIT_VERSION "\(.*\)"/\1/p' sidecar/include/reknit.h)
LIBRARY := $(BUILD)/lib/libreknit.so

# It has handlers that run at exit, so it is never unloaded.
$(LIBRARY).0: $(call objects,$(LIBRARY_SOURCES))
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) -shared -Wl,-soname,$(@F),--no-undefined,-z,nodelete $^ -ldl -o $@

$(LIBRARY): $(LIBRARY).0
	@ln -sf $(<F) $@

$(BUILD)/include/reknit.h: sidecar/include/reknit.h
	@install -D -m 644 $< $@

$(BUILD)/lib/pkgconfig/reknit.pc: sidecar/client/reknit.pc.in sidecar/include/reknit.h
	@mkdir -p $(@D)
	@sed 's/@VERSION@/$(LIBRARY_VERSION)/' $< > $@

all: $(LIBRARY) $(BUILD)/include/reknit.h $(BUILD)/lib/pkgconfig/reknit.pc

$(BUILD)/examples/kmeans: $(call objects,docs/examples/kmeans.c) $(LIBRARY)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) $< -L$(BUILD)/lib -lreknit -Wl,-rpath,'$$ORIGIN/../lib' -o $@

all: $(BUILD)/examples/kmeans
