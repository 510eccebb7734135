"""WebAssembly and Cortex-M programs, built against an install. `make test-embedded` and `make test-browser` run it."""

import re
import shutil

from installed import ROOT, InstalledTestCase

SOURCES = ROOT / "tests/usage/embedded"
WASM, THUMB = "wasm32-wasi", "thumbv7em-none-eabihf"
CALL_FROM_JAVASCRIPT = """
import { readFileSync } from "node:fs";
import { Module } from "./tdsl.mjs";

const module = await Module.load(readFileSync("model.wasm"));
const x = module.allocateCopy(new Float32Array([1, 2, 3])), result = module.allocateCopy(new Float32Array(3));
module.callFunction("model_negate", 3n, x, result);
module.callFunction("model_show", result, 7n);
try {
  module.callFunction("model_negate", -1n, x, result);
} catch (error) {
  console.log(error.message);
}
"""


class CrossTestCase(InstalledTestCase):
    def copy_sample(self, name: str) -> None:
        built_files = shutil.ignore_patterns("*.[aodh]", "*.elf", "*.wasm", "*.csv")
        shutil.copytree(ROOT / "samples" / name, self.directory, dirs_exist_ok=True, ignore=built_files)
        self.environment = self.environment | {"DIGITS_CSV": str(ROOT / "samples/digits/digits.csv")}

    def check_interface(self, options: str, compiler: str, emulator: str) -> None:
        shutil.copytree("/usr/include/dlpack", self.directory / "dlpack")
        self.shell(f"tdslc {SOURCES}/model.tdsl {options} -o model.a --header model.h")
        self.shell(
            f"{compiler} -Wall -Werror -I. -I{self.prefix}/include {SOURCES}/interface_test.c model.a -lm -o test"
        )
        self.assertEqual(self.shell(f"{emulator} test"), f"tensor([1., 2., 3.]) {1 << 40}\n")


class WebAssembly(CrossTestCase):
    def test_interface(self) -> None:
        self.check_interface(f"--target {WASM}", f"clang-19 --target={WASM}", f"{ROOT}/scripts/run-wasi")

    def test_module_from_javascript(self) -> None:
        shutil.copy(ROOT / "samples/browser/tdsl.mjs", self.directory)
        self.write("main.mjs", CALL_FROM_JAVASCRIPT)
        for cpu, has_simd in (("simd128", True), ("scalar", False)):
            with self.subTest(cpu):
                self.shell(f"tdslc {SOURCES}/model.tdsl --target {WASM} --cpu {cpu} -o model.wasm")
                self.assertEqual("f32x4." in self.shell("llvm-objdump-19 -d model.wasm"), has_simd)
                printed, message = self.shell("node main.mjs").splitlines()
                self.assertEqual(printed, "tensor([-1., -2., -3.]) 7")
                self.assertIn("the size N is -1", message)

    def test_shared_library_is_rejected(self) -> None:
        self.assertIn("must end in .wasm", self.attempt(f"tdslc {SOURCES}/model.tdsl --target {WASM} -o m.so").stdout)


class CortexM(CrossTestCase):
    def test_interface_on_m4(self) -> None:
        self.check_interface(f"--target {THUMB}", f"{ROOT}/scripts/cortex-m-cc", f"{ROOT}/scripts/run-cortex-m")

    def test_interface_on_m7(self) -> None:
        self.environment = self.environment | {"BOARD": "mps2-an500"}
        options = f"--target {THUMB} --cpu cortex-m7"
        self.check_interface(options, f"{ROOT}/scripts/cortex-m-cc", f"{ROOT}/scripts/run-cortex-m")

    def test_sample_fits_and_learns(self) -> None:
        self.copy_sample("microcontroller")
        correct_counts = re.findall(r"(\d+) of 360 held-out", self.shell("make run"))
        self.assertGreaterEqual(int(correct_counts[-1]), 0.95 * 360)
        text, data, bss = map(int, self.shell("arm-none-eabi-size digits.elf").splitlines()[1].split()[:3])
        self.assertLessEqual(text + data, 64 * 1024)
        self.assertLessEqual(data + bss, 32 * 1024)  # `bss` includes the stack
        self.assertNotRegex(self.shell("arm-none-eabi-nm digits.elf"), "malloc|sbrk|fopen")

    def test_shared_library_is_rejected(self) -> None:
        output = self.attempt(f"tdslc {SOURCES}/model.tdsl --target {THUMB} -o m.so").stdout
        self.assertIn("has no shared libraries", output)


class Browser(CrossTestCase):
    def test_page_recognizes_drawn_digits(self) -> None:
        self.copy_sample("browser")
        self.shell("make")
        self.assertIn("Recognized 0123456789", self.shell(f"node {SOURCES}/draw_digits.mjs ."))
