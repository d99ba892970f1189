PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# The tests build and boot firmware with these. Where one is missing its tests skip; in CI they fail.
PROGRAMS := gcc g++ cmake arm-none-eabi-gcc qemu-system-arm qemu-aarch64
PACKAGES := g++ cmake gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm qemu-user
MISSING = $(foreach program,$(PROGRAMS),$(if $(shell command -v $(program)),,$(program)))

.PHONY: demo test lint programs

demo: $(INSTALLED)
	$(BIN)/mantlet demo --out out/demo

test:
	$(MAKE) --no-print-directory -j 2 lint programs
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

programs:
ifneq ($(strip $(MISSING)),)
	@if [ "$$(id -u)" = 0 ] && command -v apt-get > /dev/null; then \
	    apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
	    apt-get install -qq --no-install-recommends $(PACKAGES) > /dev/null; \
	else echo "Some tests need $(strip $(MISSING)). On Debian: sudo apt-get install $(PACKAGES)"; fi
endif

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@
