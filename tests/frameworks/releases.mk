# Some of the frameworks' tests again, on other releases. `make test-release-torch-2.8` runs one.
# The oldest torch that Reknit takes and conda-forge's newest; THOROUGH=1 adds PyPI's builds, which
# have CUDA and take 5 GB each, and the oldest Trainer and Lightning.
RELEASES := torch-2.8 torch-2.14 $(if $(THOROUGH),pypi-2.11 pypi-newest oldest-trainers)
RELEASE_PYTHONS := $(RELEASES:%=$(TOOLS)/%/bin/python)

# Half an environment would pass for a whole one.
make_venv = $(1) -m venv --clear $(2) $(abspath $(@D)/..) && \
	{ $@ -m pip install --quiet --disable-pip-version-check $(3) || { rm $@; false; }; }

$(TOOLS)/torch-%/bin/python: | $(VENV)/pyvenv.cfg
	@$(conda_install) torch-$*/ 'pytorch=$*.*=$(if $(filter 2.8,$*),cpu_generic_py312,cpu)*' \
		scikit-learn pytest

$(TOOLS)/pypi-%/bin/python: | $(FRAMEWORKS_PYTHON)
	@echo "Installing with pip: torch ($*)"
	@$(call make_venv,$(FRAMEWORKS_PYTHON),,'torch$(if $(filter newest,$*),,==$*.*)' scikit-learn pytest)

$(TOOLS)/oldest-trainers/bin/python: | $(TOOLS)/torch-2.8/bin/python
	@echo "Installing with pip:" $$(cat tests/dependencies/oldest-trainers.txt)
	@$(call make_venv,$|,--system-site-packages,-r tests/dependencies/oldest-trainers.txt)

RELEASE_TESTS = $(addprefix tests/frameworks/,test_torch_calls.py test_torch_training.py test_launchers.py) \
	-m every_release
test-release-oldest-trainers: RELEASE_TESTS = tests/frameworks/unchanged \
	tests/frameworks/test_launchers.py -k '(kills_change and noisy) or own_file or deepspeed'

.PHONY: test-releases
test-releases: $(RELEASE_PYTHONS)
	@status=0; for each in $(RELEASES); do \
		$(MAKE) --no-print-directory test-release-$$each || status=1; done; exit $$status

test-release-%: all $(TOOLS)/%/bin/python
	$(TEST_ENV) $(TOOLS)/$*/bin/python -m pytest -q -p no:cacheprovider $(RELEASE_TESTS) $(PYTEST_FLAGS)
