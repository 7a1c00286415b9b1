PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The version that development uses. The package itself takes any torch from 2.11.
TORCH = torch==2.13.0
# The oldest that the GPU kernels support.
TRITON = "triton==3.6.0; sys_platform == 'linux'"
# The ends of that range. On Linux pip takes CUDA builds of several GB, unless TORCH_INDEX is PyTorch's CPU index.
OTHER_TORCHES ?= 2.11.0 2.14.1
TORCH_INDEX ?=
OTHER_VENVS ?= $(VENV)-torch-
# Those that torch 2.11 to 2.14 pin.
TRITONS ?= 3.6.0 3.7.1 3.8.0
WINDOWS ?= $(VENV)-windows
WINDOWS_TESTS ?= $(addprefix tests/test_,$(addsuffix .py,platforms scan keys serving slices fuse nn))

# Bytecode is written at a module's first import, which spares pip the thousands that are never imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-huge test-arm test-c test-wasm test-cortex-m4 test-cuda test-torch test-triton test-windows test-install lint bench

demo: $(VENV)/.installed
	$(BIN)/python -m anyrnn demo $(FILES)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

# The soaks, the fuzzing and the guard pages at full size, and all cases of the slow tests.
test-long: $(VENV)/.installed-dev
	LONG=1 $(BIN)/python -m pytest -rP tests/test_bad_days.py tests/test_bounds.py tests/test_fuzz.py
	LONG=1 $(BIN)/python -m pytest -n 2 -m sampled

# Tensors past 2^31 elements. It needs 11 GB of memory.
test-huge: $(VENV)/.installed-dev
	HUGE=1 $(BIN)/python -m pytest tests/test_huge.py

# It needs qemu-aarch64 and aarch64-linux-gnu-gcc: in Debian, qemu-user and gcc-aarch64-linux-gnu.
test-arm: $(VENV)/.installed-dev
	PYTHONPATH=benchmarks $(BIN)/python tests/emulated_arm.py

# Every exported cell through gcc and clang, as C and as C++, and under their sanitizers.
test-c: $(VENV)/.installed-dev
	LONG=1 $(BIN)/python -m pytest -n 2 tests/test_export_c.py

# Exported cells under Node, and under QEMU. Each names the packages that it lacks.
# With SILERO="WEIGHTS AUDIO --expected FILE", the voice detector runs there too.
test-wasm test-cortex-m4: test-%: $(VENV)/.installed-dev
	PYTHONPATH=examples $(BIN)/python -c "import c_targets; c_targets.TARGETS['$*'].require()"
	C_TARGET=$* $(BIN)/python -m pytest -n 2 tests/test_export_c.py
	$(if $(SILERO),$(BIN)/python examples/voice_activity.py $(SILERO) --target $*)

# The GPU tests on a CUDA device that is emulated in torch's CPU build. It needs a C++20 compiler, on Linux.
test-cuda: $(VENV)/emulated_cuda.so
	EMULATED_CUDA=$(abspath $<) PYTHONPATH=tests $(BIN)/python -m pytest -p emulated_cuda -n 2 --all-on-triton \
		-k "triton or gpu" --ignore tests/test_gpu_compiling.py

test-torch: $(addprefix test-torch-,$(OTHER_TORCHES))

test-torch-%:
	$(PYTHON) -m venv $(OTHER_VENVS)$*
	$(OTHER_VENVS)$*/bin/pip install --quiet $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==$*
	$(OTHER_VENVS)$*/bin/pip install --quiet torch==$* --editable ".[dev]"
	$(OTHER_VENVS)$*/bin/python -m pytest -n 2 --dist loadfile

test-triton: $(addprefix test-triton-,$(TRITONS))

test-triton-%: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/triton-$* triton==$*
	LONG=1 PYTHONPATH=$(abspath $(VENV))/triton-$* $(BIN)/python -m pytest -n 2 tests/test_gpu_compiling.py

# That Python does not start if its streams are files, so they are pipes.
under_wine = bash -o pipefail -c ": | wine $(WINDOWS)/python.exe $(1) 2>&1 | cat"

# Python and the wheels for Windows, under Wine. It needs wine, clang and lld, and micromamba to fetch that Python.
# Wine 8 lacks parts of the C runtime, what OpenMP calls to place its threads, and the DLL that safetensors seeds from.
test-windows: export WINEPREFIX = $(abspath $(WINDOWS))/wine
test-windows: export WINEDEBUG = -all
test-windows: export WINEDLLOVERRIDES = ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d
test-windows: export KMP_AFFINITY = disabled
test-windows:
	test -d $(WINDOWS) || micromamba create --yes --quiet --prefix $(abspath $(WINDOWS)) --platform win-64 -c conda-forge python=3.11
	cd $(WINDOWS) && echo "EXPORTS ProcessPrng=advapi32.SystemFunction036" > random.def \
		&& clang --target=x86_64-pc-windows-msvc -c -xc /dev/null -o random.obj \
		&& lld-link /dll /noentry /def:random.def /out:bcryptprimitives.dll random.obj
	wine winecfg -v win10
	$(call under_wine,-m ensurepip)
	$(call under_wine,-m pip install --quiet --no-compile --no-warn-script-location $(TORCH) --editable . hypothesis pandas pyarrow pytest)
	$(call under_wine,-m pytest $(WINDOWS_TESTS))

# Installs the last commit outside the checkout, from a wheel and then from a git URL, and runs the demo from each.
test-install:
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; cd "$$away"; unset PYTHONPATH; \
	$(PYTHON) -m venv venv; \
	git clone --quiet "$(CURDIR)" source; \
	venv/bin/pip wheel --quiet --no-deps ./source; \
	for package in anyrnn-*.whl "git+file://$(CURDIR)"; do \
		venv/bin/pip install --quiet $(TORCH) "$$package"; \
		ANYRNN_CACHE_DIR=$$(mktemp -d "$$away/kernels.XXXX") venv/bin/python -m anyrnn demo --seconds 3; \
		venv/bin/pip uninstall --quiet --yes anyrnn; \
	done

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# All of docs/performance.md. RTNEURAL names a checkout of it, and EARTHQUAKES the data of examples/earthquakes.py.
bench: $(VENV)/.installed
	$(BIN)/pip install --quiet $(TORCH) --editable ".[bench,jax]"
	$(BIN)/pip install --quiet --no-deps --requirement benchmarks/packages.txt
	$(BIN)/python benchmarks/speed.py --plot docs/speed.png
	$(BIN)/python benchmarks/speed.py --odd --seconds 1 --skip "compiled cell" JAX
	$(BIN)/python benchmarks/scaling.py --seconds 2
	$(BIN)/python benchmarks/states.py
	$(BIN)/python benchmarks/package_loops.py
	$(BIN)/python benchmarks/whole_models.py
	$(BIN)/python benchmarks/packages.py
	$(BIN)/python benchmarks/families.py
	$(BIN)/python benchmarks/decoding.py
	$(BIN)/python benchmarks/zoo.py --seconds 1
	$(BIN)/python benchmarks/layers.py --steps 2 64
	$(BIN)/python benchmarks/costs.py
	$(BIN)/python benchmarks/watching.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/tools.py
	$(BIN)/python benchmarks/exported.py $(if $(RTNEURAL),--rtneural $(RTNEURAL))
	$(BIN)/python benchmarks/bounded.py --rounds 5 --long-rounds 2 --plot docs/memory.png
	$(BIN)/python benchmarks/keyed.py $(if $(EARTHQUAKES),--earthquakes $(EARTHQUAKES))

$(VENV)/emulated_cuda.so: tests/emulated_cuda.cpp $(VENV)/.installed-dev
	torch=$$($(BIN)/python -c "import torch; print(torch.__path__[0])"); \
	$(CXX) -std=c++20 -O1 -shared -fPIC $< -o $@ -I$$torch/include -L$$torch/lib -Wl,-rpath,$$torch/lib -lc10 -ltorch_cpu

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(TORCH) $(TRITON) --editable ".[dev]"
	touch $@ $(VENV)/.installed
