$(BUILD)/tests/unit-roster: $(call sanitized,tests/unit/kube/scripted_api.c)
