"""What an object does to the program that links it."""

import platform
import re
import unittest

import numpy as np
from harness import BUILD, Test, pack

AARCH64 = ["--target", "aarch64-linux-gnu"]
IS_X86_64 = platform.machine() == "x86_64"

# No single table is large, and there are enough of them that the entry is compiled without optimization.
TABLES = """
    def lookup(tables: list[f32[4096], 200], index: i64[()]):
        return sum(table[index] for table in tables)
"""
TABLES_MAIN = """
    #include "m.h"
    int main(void) {
        float result;
        if (m_lookup(NULL, &(int64_t){5}, &result))
            return 1;
        printf("%g", result);
    }
"""


@unittest.skipUnless(IS_X86_64, "AArch64 is the other target")
class LargeData(Test):
    def setUp(self):
        super().setUp()
        self.write("m.tdsl", TABLES)
        self.write("main.c", TABLES_MAIN)
        self.write("w.safetensors", pack(**{f"tables.{i}": np.arange(4096, dtype="f4") + i for i in range(200)}))

    def link_with_gaps(self, gap, *inputs, compiler):
        """Leaves `gap` bytes of addresses on each side of the weights, where other objects' weights would be."""
        self.cc("main.c", *inputs, "-lm", compiler=compiler)
        table = self.execute("readelf", "--sections", "--wide", "a.out").stdout
        sections = re.findall(r"\] (\S+) +\w+ +([0-9a-f]{16}) \w+ (\w+) \w+ +W?A", table)
        index = max(range(len(sections)), key=lambda i: int(sections[i][2], 16))
        starts = [
            f"-Wl,--section-start={name}={int(address, 16) + count * gap:#x}"
            for count, (name, address, _) in enumerate(sections[index : index + 2], 1)
        ]
        self.cc("main.c", *inputs, "-lm", *starts, compiler=compiler)

    def test_x86_64_weights_may_be_far_from_the_code(self):
        for output in ("m.o", "m.s"):
            with self.subTest(output):
                self.tdslc("m.tdsl", "-o", output, "--header", "m.h", "--bind", "w.safetensors", "--cpu", "baseline")
                self.link_with_gaps(5 << 30, output, BUILD / "libtdsl.a", compiler="cc")
                self.assertEqual(self.execute("./a.out").stdout, "20900")

    def test_aarch64_weights_may_be_far_from_the_code(self):
        self.tdslc("m.tdsl", "-o", "m.o", "--header", "m.h", "--bind", "w.safetensors", *AARCH64)
        self.link_with_gaps(1900 << 20, "m.o", self.build_aarch64_runtime(), compiler="aarch64-linux-gnu-gcc")
        self.assertEqual(self.execute("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "./a.out").stdout, "20900")

    def write_large_tables(self):
        """Tables of this size bypass LLVM."""
        self.write("m.tdsl", TABLES.replace("4096", "16384"))
        self.write("w.safetensors", pack(**{f"tables.{i}": np.arange(16384, dtype="f4") + i for i in range(200)}))

    def test_x86_64_data_object(self):
        self.write_large_tables()
        self.tdslc("m.tdsl", "-o", "m.o", "--header", "m.h", "--bind", "w.safetensors", "--cpu", "baseline")
        self.assertIn("x86 feature: IBT, SHSTK", self.execute("readelf", "--notes", "m.o").stdout)
        self.link_with_gaps(5 << 30, "m.o", BUILD / "libtdsl.a", compiler="cc")
        self.assertEqual(self.execute("./a.out").stdout, "20900")
        self.assertRegex(self.execute("readelf", "--segments", "--wide", "a.out").stdout, r"GNU_STACK .* RW  ")

    def test_aarch64_data_object(self):
        self.write_large_tables()
        runtime = f"--runtime={self.build_aarch64_runtime()}"
        self.tdslc("m.tdsl", "-o", "m.a", "--header", "m.h", "--bind", "w.safetensors", runtime, *AARCH64)
        self.link_with_gaps(1900 << 20, "m.a", compiler="aarch64-linux-gnu-gcc")
        self.assertEqual(self.execute("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "./a.out").stdout, "20900")


# The kernel of `scale` is large enough to be launched through a pointer.
SCALE_MAIN = """
    #include "m.h"
    int main(void) {
        static float x[100000] = {0, 1}, w[] = {1, 2, 3}, result[100000];
        if (m_scale(NULL, 100000, x, w, result))
            return 1;
        printf("%g", result[1]);
    }
"""


@unittest.skipUnless(IS_X86_64, "AArch64 is the other target")
class ControlFlowProtection(Test):
    def get_merged_notes(self, linker, *inputs):
        """The linker keeps a feature only if every input has it."""
        self.execute(linker, "-r", "-o", "merged.o", "--whole-archive", *inputs)
        return self.execute("readelf", "--notes", "merged.o").stdout

    def test_x86_64_objects_and_runtime_keep_cet(self):
        for output, *libraries in [("m.o", BUILD / "libtdsl.a"), ("m.a",)]:
            with self.subTest(output):
                self.tdslc("m.tdsl", "-o", output)
                self.assertIn("x86 feature: IBT, SHSTK", self.get_merged_notes("ld", output, *libraries))

    def test_x86_64_functions_start_with_landing_pads(self):
        self.tdslc("m.tdsl", "-o", "m.o")
        listing = self.execute("objdump", "--disassemble", "--no-show-raw-insn", "m.o").stdout
        first_instructions = dict(re.findall(r"<(\S+)>:\n +\w+:\t(\w+)", listing))
        self.assertIn("m_scale_packed", first_instructions)
        self.assertEqual(set(first_instructions.values()), {"endbr64"})

    def test_aarch64_code_runs_with_bti_and_pac_enforced(self):
        compiler, runtime = "aarch64-linux-gnu-gcc", self.build_aarch64_runtime()
        self.tdslc("m.tdsl", "-o", "m.o", "--header", "m.h", *AARCH64)
        self.assertIn("AArch64 feature: BTI, PAC", self.get_merged_notes("aarch64-linux-gnu-ld", "m.o", runtime))

        # Constructors in the toolchain's start files and libgcc may have no landing pads, so this replaces them.
        self.write(
            "handle.c", "#pragma GCC visibility push(hidden)\nvoid *__dso_handle;\n_Bool __aarch64_have_lse_atomics;\n"
        )
        options = ["-shared", "-fPIC", "-nostartfiles", "-mbranch-protection=standard", "-Wl,-z,force-bti"]
        self.cc("handle.c", "m.o", runtime, *options, "-o", "m.so", compiler=compiler)
        self.write("main.c", SCALE_MAIN)
        self.cc("main.c", "./m.so", "-lm", compiler=compiler)
        done = self.execute("qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", "./a.out")
        self.assertEqual(done.stdout, "6")
