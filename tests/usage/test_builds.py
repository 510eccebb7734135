"""Make and CMake projects: dependencies, several modules, awkward paths, another processor, and a program's size."""

import os
import re
import shutil
import struct

from installed import ROOT, InstalledTestCase

MAIN = r"""
#include "first.h"
#include "second.h"

int main(void) {
    static float x[100000], y[100000], z[100000];
    if (first_shift(NULL, 100000, x, y) || second_scale(NULL, 100000, y, z))
        return 1;
    printf("%g\n", z[99999]);
}
"""

MAKEFILE = """
CFLAGS += -Wall -Wextra -Werror $(shell pkg-config --cflags tdsl)
LDLIBS += $(shell pkg-config --libs tdsl)
main: main.o first.o second.o
%.o %.h: %.tdsl
\ttdslc $< -o $*.o --header $*.h -MD -I "my layers"
main.o: first.h second.h
-include $(wildcard *.d)
"""

CMAKE = """
cmake_minimum_required(VERSION 3.21)
project(two LANGUAGES C)
{find}
tdsl_add_library(first first.tdsl IMPORT_DIRECTORIES "my layers")
tdsl_add_library(others second.tdsl third.tdsl OPTIONS -D FACTOR=10)
add_executable(main main.c)
target_link_libraries(main PRIVATE first others)
"""

SOFTMAX_MAIN = """
#include "nn.h"

int main(void) {
    float x[4] = {0}, y[4];
    return nn_softmax(NULL, 1, 4, x, y) || y[0] != 0.25;
}
"""


class Builds(InstalledTestCase):
    def setUp(self):
        super().setUp()
        self.directory /= "my project"
        self.write("my layers/layers.tdsl", "def offset(x):\n    return x + 1\n")
        self.write("first.tdsl", "from layers import offset\ndef shift(x: f32[N]):\n    return offset(x)\n")
        self.write("second.tdsl", "FACTOR = 2\ndef scale(x: f32[N]):\n    return x * FACTOR\n")
        self.write("third.tdsl", "FACTOR = 2\ndef scale(x: f32[N]):\n    return x / FACTOR\n")
        self.write("main.c", MAIN)

    def check_rebuilding(self, build, run, factor):
        self.shell(build)
        self.assertEqual(self.shell(run), f"{factor}\n")
        self.assertNotRegex(self.shell(build), r"\.tdsl\b")
        self.write("my layers/layers.tdsl", "def offset(x):\n    return x + 3\n")
        self.assertNotIn("second.tdsl", self.shell(build))
        self.assertEqual(self.shell(run), f"{3 * factor}\n")

    def test_make(self):
        self.write("Makefile", MAKEFILE)
        self.check_rebuilding("make", "./main", 2)

    def test_find_package_with_make(self):
        self.write("CMakeLists.txt", CMAKE.format(find="find_package(tdsl 0.1 REQUIRED)"))
        self.shell("cmake -B build -G 'Unix Makefiles'")
        self.check_rebuilding("cmake --build build", "build/main", 10)

    def test_cmake_and_ninja_in_a_directory_with_make_syntax(self):
        self.directory = self.directory.rename(self.directory.with_name("label=x86%20"))
        self.write("CMakeLists.txt", CMAKE.format(find="find_package(tdsl REQUIRED)"))
        self.shell("cmake -B build -G Ninja")
        self.check_rebuilding("cmake --build build", "build/main", 10)

    def test_bound_weights_are_a_dependency(self):
        header = b'{"amount": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}}'
        self.write("first.tdsl", "def shift(x: f32[N], amount: f32[()]):\n    return x + amount\n")
        project = CMAKE.format(find="find_package(tdsl REQUIRED)")
        self.write("CMakeLists.txt", project.replace("IMPORT_DIRECTORIES", "BIND my.safetensors IMPORT_DIRECTORIES"))
        self.shell("cmake -B build -G Ninja")
        for amount in 2, 5:
            weights = struct.pack("<Q", len(header)) + header + struct.pack("<f", amount)
            (self.directory / "my.safetensors").write_bytes(weights)
            self.shell("cmake --build build")
            self.assertEqual(self.shell("build/main"), f"{10 * amount}\n")

    def test_fetch_content_for_aarch64_with_ninja(self):
        fetch = f'include(FetchContent)\nFetchContent_Declare(tdsl SOURCE_DIR "{ROOT}")\n'
        self.write("CMakeLists.txt", CMAKE.format(find=fetch + "FetchContent_MakeAvailable(tdsl)"))
        self.shell(
            "cmake -B build -G Ninja -DTDSL_BUILD_COMPILER=OFF -DCMAKE_SYSTEM_NAME=Linux"
            " -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"
        )
        self.check_rebuilding("cmake --build build", "qemu-aarch64 -L /usr/aarch64-linux-gnu build/main", 10)

    def test_cross_compiling_ignores_the_spelling_of_the_processor(self):
        self.write("CMakeLists.txt", CMAKE.format(find="find_package(tdsl REQUIRED)"))
        for name, option in [("arm64", "-DCMAKE_SYSTEM_PROCESSOR=arm64"), ("unset", "")]:
            with self.subTest(processor=name):
                self.shell(
                    f"cmake -B {name} -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"
                    f" {option} && cmake --build {name} --target first"
                )
                self.assertIn("AArch64", self.shell(f"readelf --file-header {name}/libfirst.a"))

    def test_link_commands_have_libdl(self):
        """Before glibc 2.34, dlopen() is not in libc."""
        self.assertIn("-ldl", self.shell("pkg-config --libs tdsl").split())
        self.write("CMakeLists.txt", CMAKE.format(find="find_package(tdsl REQUIRED)"))
        self.assertIn("-ldl", self.shell("cmake -B build -G Ninja && ninja -C build -t commands main").split())
        self.write("bin/cc", f'#!/bin/sh\necho "$@" >arguments\nexec {shutil.which("cc")} "$@"\n')
        self.shell('chmod +x bin/cc && PATH="$PWD/bin:$PATH" tdslc second.tdsl -o second.so')
        self.assertIn("-ldl", (self.directory / "arguments").read_text().split())

    def test_install_with_another_library_directory(self):
        libdir = "lib/" + self.shell("cc -dumpmachine").strip()
        build, prefix = self.top / "multiarch-build", self.top / "multiarch"
        options = "-DTDSL_BUILD_TESTS=OFF -DTDSL_STATIC_LLVM=OFF -DCMAKE_BUILD_TYPE=Unoptimized"
        self.shell(f"cmake -S '{ROOT}' -B {build} -G Ninja {options} -DCMAKE_INSTALL_LIBDIR={libdir}")
        self.shell(f"cmake --build {build} && cmake --install {build} --prefix {prefix}")
        self.assertEqual(list(prefix.rglob("libtdsl.a")), [prefix / libdir / "libtdsl.a"])
        self.environment = self.environment | {
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
            "PKG_CONFIG_PATH": f"{prefix}/{libdir}/pkgconfig",
        }
        self.shell("tdslc second.tdsl -o second.a")
        self.write("Makefile", MAKEFILE)
        self.assertEqual(self.shell("make --silent && ./main"), "2\n")
        self.write("CMakeLists.txt", CMAKE.format(find="find_package(tdsl REQUIRED)"))
        self.shell(f"cmake -B build -G Ninja -Dtdsl_DIR={prefix}/{libdir}/cmake/tdsl && cmake --build build")
        self.assertEqual(self.shell("build/main"), "10\n")

    def test_a_program_is_small_and_needs_only_the_c_library(self):
        self.write("nn.tdsl", "def softmax(x: f32[B, N]):\n    return x.softmax(1)\n")
        self.write("main.c", SOFTMAX_MAIN)
        self.shell("tdslc nn.tdsl -o nn.o --header nn.h")
        self.shell("cc -O2 -s main.c nn.o $(pkg-config --cflags --libs tdsl) -o main && ./main")
        self.assertLess((self.directory / "main").stat().st_size, 100_000)
        needed = re.findall(r"NEEDED.*\[(.*?)\.so", self.shell("readelf --dynamic main"))
        self.assertIn("libc", needed)
        self.assertEqual([name for name in needed if name not in ("libc", "libm") and "ld-linux" not in name], [])
