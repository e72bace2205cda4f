PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
TEST_PYTHON ?= $(BIN)/python
export PATH := $(BIN):$(CURDIR)/.services/bin:$(PATH)

.PHONY: demo experiments test test-services test-timed test-gpu lint ui bench

demo: .venv/demo
	"$(BIN)/dvc" repro
	"$(BIN)/python" examples/demo.py
	@echo "The report is outputs/report.html. Browse runs and vectors with: make ui"

experiments: .venv/demo
	mkdir -p out/experiments
	cp examples/cve-t5.yaml out/experiments/params.yaml
	"$(BIN)/tvec" init out/experiments
	cd out/experiments && "$(BIN)/dvc" repro
	@echo "The report is out/experiments/outputs/report.html."

test: .venv/dev
	"$(BIN)/pytest" -n 2 --dist worksteal

test-services: .venv/dev
	"$(BIN)/pytest" -n 2 --dist loadgroup -m "services and not timed"

test-timed: .venv/dev
	"$(BIN)/pytest" -m timed

test-gpu:
	"$(TEST_PYTHON)" -c "import torch; assert torch.cuda.is_available(), 'There is no GPU.'"
	TVEC_DEVICE=cuda "$(TEST_PYTHON)" -m pytest -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests)

lint: .venv/dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

ui: .venv/demo
	"$(BIN)/tvec" ui

bench: .venv/dev
	"$(BIN)/python" -m benchmarks $(ONLY)

.venv/demo: EXTRAS = pipeline,cve
.venv/dev: EXTRAS = pipeline,cve,onnx,ray,dev
.venv/demo .venv/dev: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@ .venv/demo
