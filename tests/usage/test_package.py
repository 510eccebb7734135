"""The README's first example, installed from the .deb and from a git URL. `make test-package` runs this.

The tests with a git URL build the checkout's last commit, and take some minutes.
"""

import os
import re

from installed import BUILD, ROOT, InstalledTestCase

MAIN = r"""
#include "model.h"

#include <math.h>

int main(void) {
    enum { B = 4 };
    float x[B * 64] = {0}, loss = NAN;
    int64_t y[B] = {0};
    %s
    printf("%%.3f\n", loss);
}
"""

CMAKE = """
cmake_minimum_required(VERSION 3.21)
project(example LANGUAGES C)
include(FetchContent)
FetchContent_Declare(tdsl GIT_REPOSITORY "{url}" GIT_TAG {commit})
FetchContent_MakeAvailable(tdsl)
tdsl_add_library(model model.tdsl)
add_executable(main main.c)
target_link_libraries(main PRIVATE model)
"""


class Package(InstalledTestCase):
    def setUp(self):
        super().setUp()
        readme = (ROOT / "README.md").read_text()
        source, self.compile_command, calls = re.search(
            r"```python\n(.*?)```\s*`(tdslc .*?)`.*?```text\n(.*?)```", readme, re.DOTALL
        ).groups()
        self.write("model.tdsl", source)
        self.write("main.c", MAIN % calls)
        self.environment = self.environment | {"PATH": os.defpath, "PKG_CONFIG_PATH": ""}

    def check_program(self, command):
        self.assertAlmostEqual(float(self.shell(command)), 2.3, delta=0.3)  # log(10), before any training
        self.assertIn(b"net.2.weight", (self.directory / "trained.safetensors").read_bytes())

    def check_install(self, prefix):
        self.environment["PATH"] = f"{prefix}/bin:{os.defpath}"
        self.environment["PKG_CONFIG_PATH"] = str(next(prefix.rglob("pkgconfig")))
        self.assertEqual(self.shell("command -v tdslc"), f"{prefix}/bin/tdslc\n")
        self.shell(f"{self.compile_command} && cc main.c model.o $(pkg-config --cflags --libs tdsl) -o main")
        self.check_program("./main")

    def test_deb(self):
        package = max(BUILD.glob("tdsl_*.deb"), key=os.path.getmtime)
        self.shell(f"dpkg --extract '{package}' root")
        self.check_install(self.directory / "root/usr")
        links_shared_llvm = "libLLVM" in self.shell("ldd root/usr/bin/tdslc")
        self.assertEqual("libllvm" in self.shell(f"dpkg --field '{package}' Depends"), links_shared_llvm)

    def test_git_clone_and_make_install(self):
        self.shell(f"git clone --quiet {ROOT.as_uri()} source && make -C source install PREFIX=$PWD/prefix")
        self.shell("rm -rf source")
        self.check_install(self.directory / "prefix")

    def test_fetch_content(self):
        commit = self.shell(f"git -C '{ROOT}' rev-parse HEAD").strip()
        self.write("CMakeLists.txt", CMAKE.format(url=ROOT.as_uri(), commit=commit))
        self.shell("cmake -B build -G Ninja -DCMAKE_BUILD_TYPE=Unoptimized && ninja -C build main")
        self.check_program("build/main")
