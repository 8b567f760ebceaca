# What the goals on the command line need is installed before anything is compiled. Goals that only
# build install nothing: they name the missing packages.
VENV := $(abspath $(BUILD))/venv
PYTHON := $(VENV)/bin/python

C_SOURCES := $(shell find sidecar operator-hooks tests docs -name build -prune -o -name '*.c' -print \
	2>/dev/null)

# $(call for_goals,PATTERNS,WORDS) is WORDS if a goal matches one of PATTERNS.
for_goals = $(if $(filter $(1),$(MAKECMDGOALS)),$(2))

SYSTEM_GROUPS := $(sort \
	$(call for_goals,demo dist% test-install bench% soak test test-soak test-tsan test-local% test-gpu% gpu-bundle test-python% test-frameworks test-release%,build python) \
	$(call for_goals,test-sim%,build) \
	$(call for_goals,test test-fuzz fuzz,build python fuzz) \
	$(call for_goals,test test-unit% test-optimized%,build unit) \
	$(call for_goals,test lint lint-% format,build unit python lint) \
	$(call for_goals,bench,bench) \
	$(call for_goals,test test-local soak test-soak,local) \
	$(call for_goals,test test-local,$(if $(THOROUGH),browser)) \
	$(call for_goals,test-arm,arm) \
	$(call for_goals,venv,python) \
	$(call for_goals,image digits-image,image) \
	$(call for_goals,frameworks,python) \
	$(call for_goals,ddp-image,python image) \
	$(call for_goals,test test-cluster demo-cluster cluster-tools,python image $(if $(KUBECONFIG),,nodes)))

.PHONY: system-packages
system-packages:
	@CC='$(firstword $(CC))' tests/dependencies/system.sh \
		$(if $(SYSTEM_GROUPS),install $(SYSTEM_GROUPS),check build)

$(call objects,$(C_SOURCES)) $(call sanitized,$(C_SOURCES)): | system-packages

$(VENV)/pyvenv.cfg: | system-packages
	@echo "Making a Python environment in $(VENV)"
	@python3 -m venv $(VENV)

# The lock keeps two runs of pip apart under -j.
$(VENV)/%.installed: tests/dependencies/%.txt $(VENV)/pyvenv.cfg
	@echo "Installing with pip:" $$(grep -v '^#' $<)
	@flock $(VENV) $(PYTHON) -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

LINT_TOOLS := $(VENV)/lint.installed

# A rule that runs $(PYTHON) depends on one of these.
.PHONY: venv-dist venv-examples venv
venv-dist: $(VENV)/dist.installed
venv-examples: $(VENV)/examples.installed
venv: venv-examples $(VENV)/tests.installed

# Debian and Ubuntu package none of these.
TOOLS := $(abspath $(BUILD))/tools
conda_install = mkdir -p $(TOOLS) && flock $(TOOLS) tests/dependencies/conda.sh $(TOOLS) $(PYTHON)
KUBERNETES_VERSION := 1.34

$(TOOLS)/bin/helm: | $(VENV)/pyvenv.cfg
	@$(conda_install) helm kubernetes-helm

$(TOOLS)/bin/kubectl: | $(VENV)/pyvenv.cfg
	@$(conda_install) kubectl kubernetes-client=$(KUBERNETES_VERSION)

# This brings its own kubectl, whose version must be near the server's.
$(TOOLS)/bin/kubelet: | $(VENV)/pyvenv.cfg
	@$(conda_install) \
		"kubelet kube-proxy kube-apiserver kube-controller-manager kube-scheduler kubectl etcd" \
		$(foreach part,node server client,kubernetes-$(part)=$(KUBERNETES_VERSION)) etcd

# Debian's has no Kubernetes discovery, so none on PATH will do. This one has no promtool.
PROMETHEUS := $(TOOLS)/prometheus/bin/prometheus

$(PROMETHEUS): | $(VENV)/pyvenv.cfg
	@$(conda_install) prometheus/ prometheus

$(TOOLS)/bin/promtool: | system-packages
	@tests/dependencies/unpack.sh prometheus $@

# Servers of buckets, and programs that mount them.
BUCKET_TOOLS := $(TOOLS)/bucket/bin/minio $(TOOLS)/gcsfuse/bin/gcsfuse $(VENV)/bucket.installed

$(TOOLS)/gcsfuse/bin/gcsfuse: | $(VENV)/pyvenv.cfg
	@$(conda_install) gcsfuse/ gcsfuse

$(TOOLS)/bucket/bin/minio: | $(VENV)/pyvenv.cfg
	@$(conda_install) bucket/ minio-server rclone s3fs-fuse

.PHONY: cluster-tools
cluster-tools: $(TOOLS)/bin/helm $(TOOLS)/bin/$(if $(KUBECONFIG),kubectl,kubelet) \
	$(if $(KUBECONFIG),,$(if $(THOROUGH),$(PROMETHEUS) $(TOOLS)/bin/promtool))

# conda-forge's builds for the CPU are a fraction of the size of PyPI's.
FRAMEWORKS := $(TOOLS)/frameworks
FRAMEWORKS_PYTHON := $(FRAMEWORKS)/bin/python

$(FRAMEWORKS_PYTHON): | $(VENV)/pyvenv.cfg
	@$(conda_install) frameworks/ 'pytorch=2.13.*=cpu_generic*' 'lightgbm=4.7.*=cpu*' \
		'py-xgboost=3.4.2=cpu*' python=3.12 scikit-learn pytest torchdata
	@$@ -m pip install --quiet --disable-pip-version-check -r tests/dependencies/trainers.txt

.PHONY: frameworks
frameworks: $(FRAMEWORKS_PYTHON)
