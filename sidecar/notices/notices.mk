$(BUILD)/tests/unit-notices: $(call sanitized,tests/unit/kube/scripted_api.c)
