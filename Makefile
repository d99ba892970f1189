PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-test

# The tests build and boot firmware with these, and open the report. Where one is missing its tests
# skip; in CI they fail.
PROGRAMS := gcc g++ cmake arm-none-eabi-gcc qemu-system-arm qemu-aarch64 chromium
PACKAGES := g++ cmake gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm qemu-user chromium
MISSING = $(foreach program,$(PROGRAMS),$(if $(shell command -v $(program)),,$(program)))

BENCHMARKS := $(filter-out support guard_runtimes,$(basename $(notdir $(wildcard benchmarks/*.py))))

.PHONY: demo test test-lowest pytest lint programs bench

demo: $(INSTALLED)
	$(BIN)/mantlet demo --out out/demo

test:
	$(MAKE) --no-print-directory -j 2 lint programs
	$(MAKE) --no-print-directory pytest

pytest: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-lowest: programs out/lowest.txt
	$(MAKE) --no-print-directory pytest VENV=out/venv-lowest CONSTRAINTS=out/lowest.txt

out/lowest.txt: pyproject.toml
	mkdir -p out
	sed -n 's/^ *"\([a-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' $< > $@

# One at a time, since they are timed. `make bench-tvla` runs one; TINY=1 only shows that they run.
bench:
	$(MAKE) --no-print-directory -j 1 $(addprefix bench-,$(sort $(BENCHMARKS)))

bench-%: benchmarks/%.py $(VENV)/installed-bench
	$(BIN)/python $< $(ARGS)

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

$(INSTALLED) $(VENV)/installed-bench: $(VENV)/installed-%: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$*]'
	touch $@
