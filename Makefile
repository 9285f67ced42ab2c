# Each target installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(BIN):$(CURDIR)/.tools/minio/bin:$(PATH)

.PHONY: demo test test-slow test-minio lint test-cluster test-kills test-outages test-install test-lowest test-newest bench

demo: .venv/.installed
	$(BIN)/python examples/demo_text.py out/demo.jsonl
	$(BIN)/wdsprep write configs/demo.yaml
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_ddp.py out/demo

# The tests fork some thousands of times from a process that holds torch, and huge pages make each fork cheaper.
test test-slow test-minio: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1

# moto comes with the other packages, so this needs nothing else installed.
test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --s3-server moto

# Apart from the others, so that those stay under five minutes.
test-slow: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --s3-server moto -m slow

# The tests that use an S3 server, again on MinIO, which checks signatures and policies as S3 does.
test-minio: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --s3-server minio -m 's3 and not cluster'

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root. Ray binds to the machine's address and may contact other hosts, so it gets a network of loopback alone.
test-cluster: .venv/.installed-dev
	$(BIN)/python -m tests.wdsprep.cache_models
	unshare --net sh -c 'ip link set lo up && HF_HUB_OFFLINE=1 RAY_USAGE_STATS_ENABLED=0 $(BIN)/pytest -m cluster tests/wdsprep/execution/test_cluster.py'

test-kills: .venv/.installed-dev
	WDSPREP_KILLS=100 $(BIN)/pytest --numprocesses 2 tests/wdsprep/execution/test_kills.py tests/wdsprep/storage/test_overwrite.py tests/wdsprep/layers/test_reruns.py -m '' -k seeded

test-outages: .venv/.installed-dev
	WDSPREP_OUTAGE_SECONDS=120 $(BIN)/pytest --s3-server minio -m slow tests/outages/test_jobs.py

test-install:
	PYTHON=$(PYTHON) tests/install.sh

test-lowest:
	PYTHON=$(PYTHON) tests/lowest.sh

test-newest:
	tests/newest.sh

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(PARTS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# mistral-common would hold NumPy back, so the extra dev lists what else it needs. Only one test imports open_clip_torch,
# and what that needs goes in a folder apart: an older webdataset, and torchvision, which transformers would prefer to Pillow.
.venv/.installed-dev: .venv/.installed
	$(PIP) --editable '.[dev,ray,accelerate,lightning]'
	$(PIP) --no-deps open_clip_torch mistral-common
	$(PIP) --no-deps --upgrade --target .venv/for-open-clip ftfy torchvision wcwidth
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/for-open-clip webdataset==0.2.86
	touch $@
