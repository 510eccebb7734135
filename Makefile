# Everyday commands. Each installs the Debian or Ubuntu packages that it lacks, and says so.
#
#   make              build/tdslc and build/libtdsl.a
#   make demo         trains a classifier of handwritten digits
#   make test         the tests, which need neither PyTorch nor a GPU
#   make test-windows Windows programs, under Wine
#   make test-package the README's first example, installed from the .deb and from a git URL
#   make conformance  compares with PyTorch, and tests the Python package with it, in an environment of its own
#   make sanitize     tests under the address, undefined-behaviour and thread sanitizers
#   make bench        times published models and the kernel workloads beside other compilers
#   make gpu-check    on a machine with a GPU: conformance, compute-sanitizer and the benchmark
#   make lint         format and lint
#   make install      to PREFIX, with the runtimes that have been built
#   make package      a .deb and a tarball, in the build directory
#
# For another target, with a TRIPLE from docs/targets.md:
#
#   make runtime-TRIPLE      its runtime, for the tdslc whose own libtdsl.a is in LIBDIR
#   make conformance-TRIPLE  the conformance cases under its emulator; CASES has arguments for conform.py
#   make test-embedded       WebAssembly under Node and Cortex-M under QEMU: the C interface and the core cases
#   make test-browser        samples/browser, in headless Chromium

BUILD ?= build
PREFIX ?= /usr/local
LIBDIR ?= $(BUILD)
CMAKE_FLAGS ?=

BUILD_PACKAGES = build-essential cmake ninja-build pkg-config llvm-19-dev re2c bison libjansson-dev libdlpack-dev \
    zlib1g-dev libzstd-dev
TEST_PACKAGES = libcmocka-dev python3-dev python3-numpy qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross \
    libopenmpi-dev openmpi-bin $(if $(shell command -v cargo),,cargo)
PYTHON_PACKAGES = python3-venv python3-dev
CROSS_PACKAGES_aarch64-linux-gnu = gcc-aarch64-linux-gnu libc6-dev-arm64-cross
CROSS_PACKAGES_x86_64-w64-mingw32 = gcc-mingw-w64-x86-64-win32
CROSS_PACKAGES_wasm32-wasi = clang-19 lld-19 llvm-19 wasi-libc libclang-rt-19-dev-wasm32
CROSS_PACKAGES_thumbv7em-none-eabihf = gcc-arm-none-eabi picolibc-arm-none-eabi
EMULATOR_PACKAGES_wasm32-wasi = $(if $(shell command -v node),,nodejs)
EMULATOR_PACKAGES_thumbv7em-none-eabihf = qemu-system-arm
EMULATOR_PACKAGES_aarch64-linux-gnu = qemu-user
EMULATOR_PACKAGES_x86_64-w64-mingw32 = wine64
REQUIRE = @scripts/require-packages

VENV = $(or $(TDSL_VENV),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tdsl/conformance)
export TDSLC = $(abspath $(BUILD))/tdslc
# A directory keeps the generator that it was made with.
CONFIGURE = cmake -B $(BUILD) $(if $(wildcard $(BUILD)/CMakeCache.txt),,-G Ninja) --log-level=WARNING $(CMAKE_FLAGS)
JOBS := $(shell nproc)
CTEST = ctest --parallel $(JOBS) --output-on-failure --no-tests=error

.PHONY: all demo test-programs test test-windows test-package conformance sanitize bench gpu-check lint install package clean
.NOTPARALLEL:

all:
	$(REQUIRE) $(BUILD_PACKAGES)
	$(CONFIGURE)
	cmake --build $(BUILD) --parallel $(JOBS) --target tdslc tdsl

demo: all
	PKG_CONFIG_PATH="$(abspath $(BUILD))" $(MAKE) -C samples/digits run

test-programs:
	$(REQUIRE) $(BUILD_PACKAGES) $(TEST_PACKAGES)
	$(CONFIGURE) -DTDSL_BUILD_TESTS=ON
	cmake --build $(BUILD) --parallel $(JOBS)

test: test-programs
	$(CTEST) --test-dir $(BUILD)
	BUILD=$(BUILD) scripts/disable-optimizations

conformance: all
	$(REQUIRE) $(PYTHON_PACKAGES)
	TDSL_VENV="$(VENV)" tests/conformance/run
	"$(VENV)/bin/pip" install --quiet --force-reinstall --no-deps ./python
	cd python/tests && "$(VENV)/bin/python" -B -m unittest

runtime-%: cmake/toolchains/%.cmake
	$(REQUIRE) cmake ninja-build libdlpack-dev $(CROSS_PACKAGES_$*)
	cmake -B $(BUILD)/cross/$* -G Ninja --log-level=WARNING --toolchain "$(abspath $<)" -DTDSL_BUILD_COMPILER=OFF \
	    -DTDSL_BUILD_TESTS=OFF $(CMAKE_FLAGS)
	cmake --build $(BUILD)/cross/$* --parallel $(JOBS)
	install -D -m 644 -t "$(LIBDIR)/tdsl-runtimes/$*" $(BUILD)/cross/$*/libtdsl.a runtime/tdsl.h

conformance-%: all runtime-%
	$(REQUIRE) $(PYTHON_PACKAGES) $(EMULATOR_PACKAGES_$*)
	TDSL_VENV="$(VENV)" tests/conformance/run --target $* $(CASES)

test-windows: all runtime-x86_64-w64-mingw32
	$(REQUIRE) python3 $(EMULATOR_PACKAGES_x86_64-w64-mingw32)
	cd tests/usage && TDSL_BUILD="$(abspath $(BUILD))" python3 -B -m unittest test_windows

test-package: package
	$(REQUIRE) python3 git
	cd tests/usage && TDSL_BUILD="$(abspath $(BUILD))" python3 -B -m unittest test_package

SANITIZED = -G Ninja --log-level=WARNING -DTDSL_BUILD_TESTS=ON -DCMAKE_C_COMPILER=clang-19 -DCMAKE_BUILD_TYPE=RelWithDebInfo

# The other suites link the runtime into programs that know nothing of sanitizers.
sanitize:
	$(REQUIRE) $(BUILD_PACKAGES) $(TEST_PACKAGES) clang-19 libclang-rt-19-dev libomp-19-dev
	cmake -B $(BUILD)/sanitize-address $(SANITIZED) -DTDSL_SANITIZE=address,undefined -DTDSL_STATIC_LLVM=OFF
	cmake --build $(BUILD)/sanitize-address
	$(CTEST) --test-dir $(BUILD)/sanitize-address -R '^(runtime|unit|entry|programs|random)[.]' -E '[.]scalar$$'
	cmake -B $(BUILD)/sanitize-thread $(SANITIZED) -DTDSL_SANITIZE=thread -DTDSL_BUILD_COMPILER=OFF
	cmake --build $(BUILD)/sanitize-thread
	$(CTEST) --test-dir $(BUILD)/sanitize-thread

EMBEDDED_TRIPLES = wasm32-wasi thumbv7em-none-eabihf
TEST_EMBEDDED = cd tests/usage && TDSL_BUILD="$(abspath $(BUILD))" python3 -B -m unittest
.PHONY: test-embedded test-browser

test-embedded: CASES = tests/conformance/cases/core.tdsl
test-embedded: $(EMBEDDED_TRIPLES:%=conformance-%)
	$(TEST_EMBEDDED) test_embedded.WebAssembly test_embedded.CortexM

test-browser: all runtime-wasm32-wasi
	$(REQUIRE) python3 chromium $(EMULATOR_PACKAGES_wasm32-wasi)
	$(TEST_EMBEDDED) test_embedded.Browser

bench: all
	$(REQUIRE) $(PYTHON_PACKAGES)
	bench/run models; status=$$?; bench/run && exit $$status

gpu-check: all
	$(REQUIRE) $(PYTHON_PACKAGES)
	TDSL_VENV="$(VENV)" scripts/gpu-check

lint: test-programs
	$(REQUIRE) $(PYTHON_PACKAGES) git clang-format-19 clang-tidy-19 libomp-19-dev \
	    $(CROSS_PACKAGES_x86_64-w64-mingw32)
	BUILD=$(BUILD) scripts/lint

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

package: all
	$(REQUIRE) dpkg-dev file
	cd $(BUILD) && cpack

clean:
	rm -rf $(BUILD)
	$(MAKE) -C samples/digits clean
