# Every target installs what it needs. BAZEL=bazelisk uses your own Bazel, and EDITABLE=1 makes
# .venv follow edits under python/.
BAZEL ?= .tools/bin/bazel
BIN := .venv/bin
CXX_FILES = $(shell git ls-files '*.cc' '*.h')
BAZEL_FILES = $(shell git ls-files '*.bazel' '*.bzl' WORKSPACE)
# Bazel 6 has these built in, and would have to download them to load them.
BAZEL_6_RULES := -native-cc-binary,-native-cc-library,-native-cc-test,-native-sh-test

.PHONY: demo test compat frameworks serving trackers test-oldest test-arm64 sanitize fuzz lint format wheel setup system tools

demo: system
	scripts/setup.sh python examples demo
	$(BIN)/dryrun run examples/llama_train.py

test: setup
	$(BAZEL) test $(BAZEL_FLAGS) //...
	BAZEL=$(BAZEL) $(BIN)/pytest tests/install
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/python/mindspore
	.venv-mindspore/bin/pytest tests/python/mindspore

# The PyTorch tests on each tested release, or on those in RELEASES="2.7 2.10".
compat: system
	scripts/setup.sh uv
	$(BIN)/python scripts/compat.py $(RELEASES)

# Training frameworks by their own commands, or those in CASES="swift deepspeed".
frameworks: system
	scripts/wheel.sh 3.11
	scripts/setup.sh frameworks
	$(BIN)/python benchmarks/frameworks/run.py $(CASES)

# The real vLLM, in each supported release. It takes the tests, and then the benchmarks.
serving: system
	scripts/wheel.sh 3.11
	scripts/setup.sh serving
	for folder in build/serving/*; do $$folder/bin/pytest tests/python/serving || exit; done
	build/serving/vllm-ascend-0.23.0/bin/python benchmarks/serving/run.py

test-oldest: system
	scripts/setup.sh uv
	$(BIN)/python scripts/compat.py --check 2.7

# Every experiment tracker, against a server on this machine. `make test` has only the light ones.
trackers: system
	scripts/setup.sh trackers
	.venv-trackers/bin/pytest tests/python/integrations/test_trackers.py

# The core's tests, cross-compiled and run under qemu.
test-arm64: system
	scripts/setup.sh arm64
	cmake -S . -B build/arm64/cmake -G Ninja --toolchain cmake/arm64.cmake \
	  -DCMAKE_BUILD_TYPE=None -DDRYRUN_BUILD_TESTS=ON
	cmake --build build/arm64/cmake -j $$(nproc)
	ctest --test-dir build/arm64/cmake --verbose

sanitize: tools
	$(BAZEL) test --config=asan //tests/...
	$(BAZEL) test --config=tsan //tests/...

# The tests run a few hundred of these rounds. Each value of SEED gives other inputs.
ROUNDS ?= 3000
SEED ?= 1
fuzz: setup
	$(BAZEL) test --config=asan --test_timeout=3600 --test_env=FUZZ_ROUNDS=$(ROUNDS) \
	    --test_env=FUZZ_SEED=$(SEED) //tests/cpp:fuzz_test
	FUZZ_ROUNDS=$(ROUNDS) FUZZ_SEED=$(SEED) $(BIN)/pytest tests/python/reports/test_fuzz.py

lint: tools | $(BIN)/ruff
	scripts/setup.sh linters
	clang-format-22 --dry-run --Werror $(CXX_FILES)
	.tools/bin/buildifier -mode=check -lint=warn -warnings=$(BAZEL_6_RULES) $(BAZEL_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/tidy.py

format: | $(BIN)/ruff
	scripts/setup.sh linters
	clang-format-22 -i $(CXX_FILES)
	$(BIN)/ruff format

# One wheel for each Python, as in `make wheel PYTHON="3.10 3.13"`.
PYTHON ?= python3
wheel:
	scripts/setup.sh uv
	scripts/wheel.sh $(PYTHON)

setup: tools
	scripts/setup.sh browser
	scripts/setup.sh python examples test newest
	scripts/setup.sh mindspore
	$(BIN)/python -m dryrun.pytorch.build

$(BIN)/ruff:
	$(MAKE) setup

tools: system
	scripts/setup.sh bazel

system:
	scripts/setup.sh system
