# The assembler reads the page, so the compiler does not list it.
$(call objects,sidecar/telemetry/status_server.c) $(call sanitized,sidecar/telemetry/status_server.c): \
	sidecar/telemetry/status_page.html
