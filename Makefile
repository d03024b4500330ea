# Each target installs what it needs. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More workers than cores, as most jobs spend part of their time asleep.
WORKERS ?= $(shell n=$$(nproc); echo $$((n < 7 ? n + 2 : 8)))
LAUNCHERS_VENV ?= build/venv-launchers
MATRIX ?= torch==2.6.* torch
WAYS ?= address thread 2.11 2.13 2.14 2.15
OLD_NCCL_TESTS ?= tests/nccl
# Of those, `make test` has time only for the ones that guard against a false alarm or a lost checkpoint.
AGAINST_HARM := tests/nccl/test_nccl_no_harm.py tests/nccl/test_release.py tests/nccl/test_graphs.py

# Without bytecode, every process would compile torch's sources again as it imports them.
unexport PYTHONDONTWRITEBYTECODE
# On a miss, ccache would otherwise preprocess each file twice.
export CCACHE_DEPEND ?= 1

# Folders are listed too, so that removing a file counts as a change.
SOURCES := CMakeLists.txt pyproject.toml docs/troubleshooting.md $(shell find cmake python src \( -name __pycache__ -o -name train \) -prune -o -print)
CPP_FILES = $(shell find $(wildcard bench examples include src tests) -name '*.cpp' -o -name '*.h')

# For the torch in .venv, and with the monitor that is already there.
configure_accelerator = packages=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'); \
  cmake --preset $1 --log-level=WARNING -DLOCKSTEP_TORCH="$$packages/torch" \
    -DLOCKSTEP_MONITOR="$$packages/torch_lockstep/lockstep-monitor" $2

.PHONY: test-programs help demo demo-nccl install examples dist test test-cpp test-python test-old-nccl test-sanitized test-slow test-install test-launchers test-libraries \
        test-upstream test-matrix test-accelerator test-gpu gpu-kit bench fuzz lint format clean \
        packages-build packages-accelerator packages-test packages-lint packages-fuzz packages-launchers
.NOTPARALLEL:

help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 16

demo: install ## diagnose a broken training job, then run its fixed twin
	@$(BIN)/python examples/demo/run.py

demo-nccl: install ## the same for a DDP job on NCCL: on a GPU if there is one, and else on the stand-in
	@$(BIN)/python examples/demo/run.py --nccl

install: $(VENV)/.project ## build the project into .venv

examples: install packages-accelerator ## build the C++ library, and its examples into build/examples
	$(call configure_accelerator,accelerator,-DLOCKSTEP_TESTS=OFF)
	cmake --build build/accelerator -j $$(nproc)

dist: $(VENV)/.dist packages-build ## put in dist/ a manylinux wheel and a static `lockstep`; needs micromamba
	scripts/dist $(VENV)

# Side by side, so that one compiles while the other downloads. The last needs what both have built.
test: packages-test packages-accelerator ## run the C++ and the Python tests
	@mkdir -p build; $(MAKE) -k test-cpp build/venv-torch-2.11/.packages >build/test-cpp.log 2>&1 & cpp=$$!; \
	  $(MAKE) -k test-python test-old-nccl OLD_NCCL_TESTS="$(AGAINST_HARM)"; python=$$?; wait $$cpp; cpp=$$?; cat build/test-cpp.log; \
	  $(MAKE) test-sanitized && exit $$((python || cpp))

test-cpp: packages-test ## the unit tests under ASan and UBSan; those with threads under TSan too
	for preset in asan tsan; do \
	  cmake --preset $$preset --log-level=WARNING && cmake --build --preset $$preset -j $$(nproc) && \
	    ctest --preset $$preset -j $$(nproc) --no-tests=error || exit; \
	done

# Not optimised, as that would cost more time than the tests take.
test-programs: packages-test packages-accelerator $(VENV)/.test install
	$(call configure_accelerator,accelerator-tests)
	cmake --build build/accelerator-tests -j $$(nproc)

test-python: test-programs ## real jobs under the guard; ARGS go to pytest
	scripts/run-jobs $(BIN)/python -n $(WORKERS) $(ARGS)

test-old-nccl: build/venv-torch-2.11/.project ## the NCCL jobs on torch 2.11's backend, on the stand-in
	scripts/run-jobs build/venv-torch-2.11/bin/python -n $(WORKERS) $(OLD_NCCL_TESTS)

test-sanitized: packages-test $(VENV)/.test install ## real jobs whose monitor runs under ASan and UBSan
	cmake --preset asan --log-level=WARNING
	cmake --build --preset asan -j $$(nproc) --target lockstep-monitor
	$(BIN)/python -m pytest -n $(WORKERS) -m sanitized tests/jobs/hosts/test_sanitized_monitor.py

test-slow: test-programs ## the tests that `make test` leaves out for time
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# pytest would take ARGS that choose no test of one environment for a failure: that is its status 5.
test-libraries: build/venv-libraries/.project build/venv-old-trl/.project ## jobs on DeepSpeed, TRL, Trainer and more
	build/venv-libraries/bin/python -m pytest -m libraries tests/libraries $(ARGS) || test $$? = 5
	build/venv-old-trl/bin/python -m pytest -m old_trl tests/libraries $(ARGS) || test $$? = 5

test-upstream: build/venv-libraries/.project ## the own tests of torch, Accelerate, Lightning and Transformers, under the guard
	build/venv-libraries/bin/python -m pytest -m upstream tests/libraries $(ARGS)

test-install: $(VENV)/.test install dist ## try two wheels, HEAD by its git URL, and the static binary
	$(BIN)/python -m pytest -m install tests/jobs/installing/test_install.py $(ARGS)

test-launchers: packages-launchers test-programs ## torchrun, Accelerate, SLURM, Open MPI, DeepSpeed and Ray on test hosts
	$(MAKE) VENV=$(LAUNCHERS_VENV) install
	$(LAUNCHERS_VENV)/bin/uv pip install --python $(LAUNCHERS_VENV)/bin/python -r requirements/launchers.txt
	$(LAUNCHERS_VENV)/bin/python -m pytest -m launchers tests/launchers $(ARGS)

test-matrix: $(VENV)/.demo ## the cases on each torch in MATRIX: by default 2.6 and the newest
	set -f; scripts/test-matrix $(VENV) $(WORKERS) $(MATRIX)

test-accelerator: packages-test packages-accelerator $(VENV)/.test install ## the C++ library in each of WAYS: sanitized, or on another torch
	scripts/test-accelerator $(VENV) $(WAYS)

test-gpu: ## all that needs a GPU, with the torch of PYTHON and no network; ARGS name the parts
	@scripts/test-gpu $(PYTHON) $(ARGS)

gpu-kit: $(VENV)/.demo ## put in dist/ what test-gpu needs on a machine that cannot build the project
	rm -rf dist
	$(BIN)/uv build --quiet --wheel --no-build-isolation --python $(BIN)/python -C build-dir=build/wheel .
	$(PYTHON) -m pip download --quiet --dest dist pytest pytest-xdist exceptiongroup tomli

bench: packages-test packages-accelerator $(VENV)/.test install ## measure the guard and the C++ library; ARGS name the parts
	$(call configure_accelerator,accelerator)
	$(BIN)/python bench/run.py $(ARGS)

fuzz: packages-fuzz ## fuzz each reader and the link for ten minutes; ARGS name the targets and the seconds
	scripts/fuzz $(ARGS)

lint: packages-lint $(VENV)/.lint ## clang-format, ruff, mypy and clang-tidy
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cmake --preset dev --log-level=WARNING
	$(call configure_accelerator,accelerator,-B build/lint -DLOCKSTEP_MERGE=OFF -DLOCKSTEP_MONITOR=)
	$(BIN)/python scripts/tidy.py --also build/lint build/dev $(filter %.cpp,$(CPP_FILES))

format: packages-lint $(VENV)/.lint ## format all sources in place
	clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

clean: ## remove what was built, but keep .venv
	rm -rf build dist $(VENV)/.project

packages-build packages-accelerator packages-test packages-lint packages-fuzz packages-launchers: packages-%:
	@scripts/system-packages $* $(PYTHON)

$(BIN)/uv: | packages-build
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.test $(VENV)/.lint: $(VENV)/.demo
$(VENV)/.demo $(VENV)/.dist $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: requirements/%.txt | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python -r requirements/$*.txt
	@touch $@

$(VENV)/.project: $(VENV)/.demo $(SOURCES) | packages-build
	$(BIN)/uv pip install --python $(BIN)/python --no-build-isolation --no-deps --reinstall \
	  -C build-dir=build/wheel .
	@touch $@

# Environments of pinned libraries. DeepSpeed is installed without compiling any of its kernels.
.PRECIOUS: build/venv-%/.packages
build/venv-%/.packages: requirements/%.txt requirements/physicsnemo.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/uv pip install --quiet --python $(@D) -r $<
	test $* != libraries || $(BIN)/uv pip install --quiet --python $(@D) --no-deps -r requirements/physicsnemo.txt
	@touch $@

build/venv-%/.project: build/venv-%/.packages $(VENV)/.demo $(SOURCES) | packages-build
	$(BIN)/uv build --quiet --wheel --no-build-isolation --python $(BIN)/python -C build-dir=build/wheel -o $(@D)/wheel .
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps --reinstall $(@D)/wheel/*.whl
	@touch $@
