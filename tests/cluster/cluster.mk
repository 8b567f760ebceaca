# `make test-cluster PYTEST_FLAGS='-k stateful'` runs some of the tests.
WITH_CLUSTER = MAKE='$(MAKE)' REKNIT_BUILD=$(abspath $(BUILD)) tests/cluster/with-cluster.sh $(PYTHON)

.PHONY: test-cluster demo-cluster
test-cluster: venv | system-packages
	+@$(WITH_CLUSTER) test -m pytest -v -ra -p no:cacheprovider -n 4 --maxschedchunk 1 tests/cluster \
		$(PYTEST_SELECTION) $(PYTEST_FLAGS)

demo-cluster: $(VENV)/pyvenv.cfg | system-packages
	+@$(WITH_CLUSTER) demo tests/cluster/demo.py
