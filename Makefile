# Each target does its own set-up, and skips whatever is done already.

# The tests run on Debian's Python, as the image does. It is also faster than a plain build, such as pyenv's.
TEST_PYTHON = $(or $(PYTHON),$(wildcard /usr/bin/python3.11),python3)
# Debian leaves tc, nft and depmod off an ordinary user's path.
export PATH := $(PATH):/usr/sbin:/sbin

# Each test process would otherwise compile every test anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
# On Debian 12, promtool comes with prometheus.
LAB_PACKAGES := gcc g++ git iproute2 util-linux nftables libibverbs-dev ibverbs-providers perftest iperf3 \
	prometheus prometheus-node-exporter qemu-system-x86 cpio kmod libfaketime \
	prometheus-alertmanager containerd runc buildah catatonit mmdebstrap systemd openssl chromium openssh-client \
	slurmctld slurmd slurm-client munge lldpd ibsim-utils opensm infiniband-diags ansible-core docker-registry python3-pip
# Debian's npm would remove a Node.js from elsewhere, which brings its own.
LAB_PACKAGES += $(if $(shell command -v npm),,npm)

.PHONY: help demo deploy test quick lint soak benchmarks docs picture venv labs
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-11s %s\n", $$1, $$2 }' Makefile

demo: ## Watch four agents find a cut link; needs no root and no GPU. DURATION=10m lasts longer
	@scripts/make_venv.sh .venv-demo .
	@.venv-demo/bin/ringwatch demo $(if $(DURATION),--duration $(DURATION))

deploy: ## Build the image, push it to REGISTRY=..., and install the chart
	@scripts/deploy.sh

# A lab waits for rings about a third of the time, so three processes keep two cores busy.
test: labs lint ## Run the linters, and every test but the soak tests
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder

# The tests build many sysfs trees, which is twice as fast in memory.
quick: venv ## Run the fast tests that need no lab
	TMPDIR=/dev/shm $(BIN)/pytest -m 'not lab and not slow and not soak' -n auto

lint: venv ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --no-namespace-packages agent/ringwatch/workers/*.py
	$(BIN)/lint-imports

soak: labs venv ## Run the tests that take many minutes
	$(BIN)/pytest -m soak

benchmarks: labs venv ## Measure the figures that the docs quote
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.simulator

docs: venv ## Write the docs' generated tables, and the dashboards
	$(BIN)/python scripts/generate_docs.py
	$(BIN)/python -m dashboards

picture: labs venv ## Take the pictures of the pages anew
	@scripts/install_packages.sh fonts-inter pngquant
	$(BIN)/python -m scripts.take_picture

venv: ## Set up .venv, with the development tools
	@PYTHON=$(TEST_PYTHON) scripts/make_venv.sh .venv '.[dev]'

labs: ## Install the Debian packages that the labs need
	@scripts/install_packages.sh $(LAB_PACKAGES) || { \
		[ -z "$$CI" ] && echo "Going on: the labs that lack something will be skipped." >&2; }
