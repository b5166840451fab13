PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

MINUTES ?= 20
SIMULATE := $(BIN)/python -m tests.simulation
BENCH := .venv-bench/bin/python -m benchmarks

.PHONY: axe docs demo test gpu-check coverage test-oldest test-python lint simulate simulate-million soak soak-saturated bench bench-step bench-links bench-training bench-quality bench-pipeline bench-followers bench-frameworks bench-long-runs bench-accidents bench-cluster bench-internet bench-devices

demo: .venv/installed
	$(BIN)/covey demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m compileall -q src tests benchmarks
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)
	$(if $(ARGS),,$(MAKE) test ARGS=--standin)

# The tests check the monitor's page for accessibility if they find this.
axe: .venv/share/axe.min.js
.venv/share/axe.min.js: | .venv/installed
	mkdir -p $(@D)
	cd $(@D) && tar -xzf "$$(npm pack --silent axe-core@4.14.1)" --strip-components 1 package/axe.min.js

gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

coverage: .venv/installed-dev
	$(MAKE) test ARGS='--cov covey --cov-report term:skip-covered --cov-report html $(ARGS)'

test-oldest: EXTRAS := autotune c config examples hub lightning proxy redis schema telemetry tensorboard transformers wandb
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip compile --quiet --python .venv-oldest --resolution lowest-direct --no-emit-package covey \
		$(EXTRAS:%=--extra %) pyproject.toml >.venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/constraints.txt --editable '.[dev]'
	.venv-oldest/bin/pytest --numprocesses 2 --dist worksteal -k 'not (cluster or bagua or site or test_run.py or ranks)' $(ARGS)

test-python: VERSION ?= 3.14
test-python: SWARM := utils net dht averaging compression tensors data run optim pipeline follow moe monitor cli simulation systems
test-python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-$(VERSION) --override-channels --channel conda-forge \
		python=$(VERSION) pip 'pytorch=*=cpu*'
	.venv-$(VERSION)/bin/pip install --quiet --editable '.[dev]'
	.venv-$(VERSION)/bin/pytest --numprocesses 2 --dist worksteal $(SWARM:%=tests/%) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
# Most of that time goes into the frameworks' own sources, so the other systems do without their integrations.
	for system in win32 darwin; do \
		$(BIN)/mypy --platform $$system --cache-dir .mypy_cache/$$system --exclude src/covey/integrations || exit; done
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/site

simulate: MODES := default delayed_round delayed_update delayed_both power_sgd delayed_power_sgd diloco \
	streaming_diloco sparse_loco local_updates delayed_local_updates
simulate: .venv/installed-dev
	$(SIMULATE) random_faults --seeds 8000
	$(SIMULATE) random_training_faults --seeds 2000
	$(SIMULATE) random_training_faults --seeds 300 --option packs=True --option guests=True
	$(SIMULATE) random_accidents --seeds 100000
	for name in hub_lost hub_idle only_clients no_node_left relay_lost no_relay clients_under_random_faults; do \
		$(SIMULATE) $$name --seeds 50 || exit; done
	for mode in $(MODES); do $(SIMULATE) random_training_faults --seeds 300 --option "mode='$$mode'" --option guests=True || exit; done
	for mode in $(MODES); do $(SIMULATE) ending_under_faults --seeds 200 --option "mode='$$mode'" || exit; done
	$(SIMULATE) ending_under_faults --seeds 200 --option "mode='local_updates'" --option every=5
	for mode in $(MODES); do $(SIMULATE) unlike_hardware --seeds 50 --option "mode='$$mode'" || exit; done
	for kind in collection wifi; do $(SIMULATE) hiccup --seeds 200 --option "kind='$$kind'" --option in_round=True || exit; done
	for mode in $(MODES); do $(SIMULATE) changes_under_faults --seeds 100 --option "mode='$$mode'" || exit; done
	$(SIMULATE) change_in_rotating_groups --seeds 50
	$(SIMULATE) random_pipeline_faults --seeds 10000
	for how in kill vanish; do $(SIMULATE) replica_lost --seeds 50 --option "how='$$how'" || exit; done
	for name in wrong_scale source_misses_epochs replica_misses_the_end stage_comes_back_from_a_spare_copy; do $(SIMULATE) $$name --seeds 200 || exit; done
	for name in followers_under_faults rollouts_under_faults; do $(SIMULATE) $$name --seeds 1000 || exit; done
	for trouble in slow frozen damaged "thin link"; do $(SIMULATE) peer_in_trouble --seeds 20 --option "trouble='$$trouble'" || exit; done
	for mode in $(MODES); do $(SIMULATE) healthy_run --seeds 20 --option "mode='$$mode'" || exit; done
	$(SIMULATE) slow_replica --seeds 5
	$(SIMULATE) many_followers --seed 0 --quiet
	$(SIMULATE) saturated --seed 0 --quiet
	for how in kill vanish leave; do $(SIMULATE) records_outlive_their_nodes --seeds 5 --option "how='$$how'" || exit; done
	for size in 64 256; do $(SIMULATE) large_swarm --seed 0 --quiet --option size=$$size || exit; done
	$(SIMULATE) every_crash
	for size in 100 1000; do $(SIMULATE) dht_under_loss --seed 0 --quiet --option size=$$size || exit; done
	for depth in 2 3 4; do $(SIMULATE) moshpit --seed 0 --quiet --option bits=2 --option depth=$$depth || exit; done
	$(SIMULATE) moshpit --seed 0 --quiet
	$(SIMULATE) moshpit --seed 0 --quiet --option rounds=4 --option lost=0.05

simulate-million: .venv/installed-dev
	$(SIMULATE) interleaving --seeds 1000000

soak-saturated: .venv/installed
	$(BIN)/python -m benchmarks.saturated --minutes $(MINUTES)

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak --minutes $(MINUTES)

bench: .venv-bench/installed-peers
	$(BENCH).rounds --size 100MB --rounds 9
	for busy in 1 4; do $(BENCH).rounds --size 100MB --rounds 9 --systems covey --busy $$busy || exit; done
	$(BENCH).rounds --size 4kB --rounds 50
	$(BENCH).rounds --size 100MB --peers 2 --systems covey
	$(BENCH).rounds --size 1GB --peers 2 --systems covey
	$(BENCH).threads
	$(BENCH).codecs
	$(BENCH).dht
	$(BENCH).optimizer
	$(BENCH).bootstrap
	$(BENCH).faults
	$(BENCH).experts
	$(BENCH).adapters

bench-step: .venv-bench/installed-peers
	$(BENCH).step

bench-frameworks: .venv/installed-dev
	for name in lightning_overhead trainer_overhead monitor; do $(BIN)/python -m benchmarks.$$name || exit; done

bench-links: .venv-bench/installed-peers
	$(BENCH).links

bench-training: .venv-bench/installed-peers
	mkdir -p build
	$(BENCH).training --plot build/training.png
	$(BENCH).training --steps 4800 --modes alone --tasks images --try '{"lr": 0.0025}'
	$(BENCH).training --steps 4800 --modes diloco sparse --tasks images --try '{"lr": 0.005}'
	$(BENCH).overlap

bench-quality: .venv/installed-dev
	$(BIN)/python -m benchmarks.quality
	$(BIN)/python -m benchmarks.automatic

bench-pipeline: .venv/installed
	$(BIN)/python -m benchmarks.pipeline

bench-followers: .venv/installed-dev
	$(BIN)/python -m benchmarks.followers
	$(BIN)/python -m benchmarks.grpo

bench-long-runs: .venv/installed-dev
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.memory --millions 302 --modes default
	$(BIN)/python -m benchmarks.site_memory
	$(BIN)/python -m benchmarks.long_runs

bench-accidents: .venv/installed
	$(BIN)/python -m benchmarks.accidents

bench-cluster: .venv/installed-dev
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.toolkit
	$(BIN)/python -m benchmarks.sites
	$(BIN)/python -m benchmarks.site_links

bench-devices: .venv/installed-dev
	$(BIN)/python -m benchmarks.devices --tensors 20
	$(BIN)/python -m benchmarks.devices --tensors 2000 --modes default "8-bit codec" offloaded DiLoCo
	$(BIN)/python -m benchmarks.memory --standin --millions 34

bench-internet: .venv/installed
	$(BIN)/python -m benchmarks.internet

.venv/installed .venv-bench/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet '$(TORCH)'
	$(@D)/bin/pip install --quiet --editable .
	touch $@

.venv-bench/installed-peers: .venv-bench/installed
	$(@D)/bin/pip install --quiet hivemind==1.1.12 bitsandbytes==0.50.2 matplotlib
	$(@D)/bin/pip install --quiet torchft==0.2.0 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
