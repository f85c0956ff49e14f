# Every target installs what it needs. BAZEL=bazelisk uses your own Bazel, and EDITABLE=1 makes
# .venv follow edits under python/.
BAZEL ?= .tools/bin/bazel
BIN := .venv/bin
CXX_FILES = $(shell git ls-files '*.cc' '*.h')
BAZEL_FILES = $(shell git ls-files '*.bazel' '*.bzl' WORKSPACE)
# Bazel 6 has these built in, and would have to download them to load them.
BAZEL_6_RULES := -native-cc-binary,-native-cc-library,-native-cc-test,-native-sh-test

.PHONY: demo test sanitize lint format wheel setup system tools

demo: system
	scripts/setup.sh python examples
	$(BIN)/dryrun run examples/llama_train.py

test: setup
	$(BAZEL) test //...
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/python/mindspore
	.venv-mindspore/bin/pytest tests/python/mindspore

sanitize: tools
	$(BAZEL) test --config=asan //tests/...
	$(BAZEL) test --config=tsan //tests/...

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

wheel: system
	scripts/setup.sh uv
	$(BIN)/uv build --wheel

setup: tools
	scripts/setup.sh browser
	scripts/setup.sh python examples test
	scripts/setup.sh mindspore
	$(BIN)/python -m dryrun.pytorch.build

$(BIN)/ruff:
	$(MAKE) setup

tools: system
	scripts/setup.sh bazel

system:
	scripts/setup.sh system
