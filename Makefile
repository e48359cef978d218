PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD ?= docker build

.PHONY: demo test lint chaos test-tools test-cluster images kind bench generate

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-bench/installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable '.[bench]'
	touch $@

# Crawls the standard library's sources, or else FOLDER.
demo: .venv/installed
	$(BIN)/python examples/crawl/demo.py $(FOLDER)

test: .venv/installed
	$(BIN)/pytest --quiet --numprocesses 4

# Needs Linux with ip, nft and unshare. For the options, see docs/faults.md or pass ARGS=--help.
chaos: .venv/installed
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

# Needs prometheus, promtool, chromium, curl and jq on PATH.
test-tools: .venv/installed
	$(BIN)/pytest --quiet --numprocesses 2 tests/tools

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the CRD and the reference page from the Pipeline model, the limits and the commands.
generate: .venv/installed
	$(BIN)/python tests/generated.py

images:
	$(BUILD) -t localhost/tuplegrid:dev .
	$(BUILD) -t localhost/tuplegrid-crawl:dev examples/crawl
	$(BUILD) -t localhost/tuplegrid-mining:dev examples/mining
	$(BUILD) -t localhost/tuplegrid-test:dev -t localhost/tuplegrid-test:next -f tests/cluster/Dockerfile tests

# Uses kubectl's current cluster, which must have the images; see docs/development.md.
test-cluster: .venv/installed
	PATH="$(BIN):$$PATH" HELM_SET="$(HELM_SET)" pytest --quiet tests/cluster $(ARGS)

kind: images .venv/installed
	kind get clusters | grep -qx tuplegrid || kind create cluster --name tuplegrid
	kubectl config use-context kind-tuplegrid
	kind load docker-image --name tuplegrid localhost/tuplegrid:dev localhost/tuplegrid-crawl:dev
	helm upgrade --install --wait tuplegrid charts/tuplegrid
	PATH="$(BIN):$$PATH" examples/crawl/on-cluster.sh

# Needs redis-server on PATH.
bench: .venv-bench/installed
	cd benchmarks && for each in pipeline space wide scaling; do ../.venv-bench/bin/python $$each.py || exit; done
	cd benchmarks && unshare --map-root-user --net sh -c 'ip link set lo up && ../.venv-bench/bin/python executor.py && ../.venv-bench/bin/python dataflow.py'
