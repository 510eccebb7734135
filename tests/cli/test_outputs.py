import json
import os
import platform
import shlex
import shutil
import unittest

import numpy as np
from harness import BUILD, ROOT, Test, pack

MAIN = """
    #include "m.h"
    int main(void) {
        float x[37], w[] = {1, 2, 3}, result[37];
        for (int i = 0; i < 37; i++)
            x[i] = (float)i;
        if (m_scale(NULL, 37, x, w, result))
            return puts(tdsl_message(NULL)), 1;
        printf("%g %g", result[1], result[36]);
    }
"""


class Outputs(Test):
    def setUp(self):
        super().setUp()
        self.write("main.c", MAIN)

    def test_each_format_links_and_runs(self):
        for output, *libraries in [("m.o", BUILD / "libtdsl.a"), ("m.s", BUILD / "libtdsl.a"), ("m.a",), ("./m.so",)]:
            with self.subTest(output):
                self.assertEqual(self.tdslc("m.tdsl", "-o", output, "--header", "m.h"), "")
                self.cc("main.c", output, *libraries, "-lm", "-Wl,--fatal-warnings")
                self.assertEqual(self.execute("./a.out").stdout, "6 216")
        self.tdslc("m.tdsl", "-o", "m.ll")
        self.assertIn(b"define i32 @m_scale(", self.read("m.ll"))

    def test_the_same_input_gives_the_same_bytes(self):
        source = ROOT / "samples/digits/digits.tdsl"
        for output in ("m.o", "m.a", "m.so"):
            self.tdslc(source, "-o", output)
            first = self.read(output)
            self.tdslc(source, "-o", output, preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
            self.assertTrue(self.read(output) == first, output)

    def test_modules_link_together(self):
        self.tdslc("m.tdsl", "-o", "m.a", "--header", "m.h")
        self.tdslc("m.tdsl", "-o", "n.a", "--prefix", "n")
        self.cc("main.c", "-Wl,-u,n_scale", "m.a", "n.a", "-lm")
        self.assertEqual(self.execute("./a.out").stdout, "6 216")

    def test_manifest(self):
        self.write("nn.tdsl", "def positives(x: f32[B, N], n0: int):\n    x += 1\n    return x[x > n0]\n")
        (function,) = json.loads(self.tdslc("nn.tdsl", "--manifest", "-"))["functions"]
        self.assertEqual((function["symbol"], function["dims"]), ("nn_positives", ["B", "N"]))
        x, n0 = function["parameters"]
        self.assertEqual(x, {"name": "x", "dtype": "f32", "shape": ["B", "N"], "written": True, "kind": "tensor"})
        self.assertEqual(n0["kind"], "int")
        self.assertEqual(function["results"], [{"name": "result", "dtype": "f32", "shape": ["n0_"]}])
        self.assertEqual(function["computed_dims"], [{"name": "n0_", "max": "B * N"}])

    def test_manifest_lists_and_grad_mode_writes(self):
        self.write(
            "nn.tdsl",
            """
            def update(a: list[list[f32[1], 1], 2], b: f32[1], c: f32[1]):
                a[1][0].add_(1)
                b.detach().add_(1)
                with torch.no_grad():
                    c += 1
            """,
        )
        (function,) = json.loads(self.tdslc("nn.tdsl", "--manifest", "-"))["functions"]
        self.assertEqual(function["list_lengths"], {"a": 2, "a.0": 1, "a.1": 1})
        self.assertEqual(function["grad_mode_writes"], ["a.1.0"])

    def test_make_follows_imports_and_weights(self):
        inputs = [
            self.write("a b#$:c/layers.tdsl", "def twice(x):\n    return 2 * x\n"),
            self.write("w 1.safetensors", pack(w=np.ones(3, "f4"))),
            self.write("m.tdsl", "from layers import twice\ndef f(x: f32[3], w: f32[3]):\n    return twice(x * w)\n"),
        ]
        self.tdslc("m.tdsl", "-o", "m.o", "-MD", "-I", "a b#$:c", "--bind", "w 1.safetensors")
        self.write("Makefile", "m.o:\n\ttrue\ninclude m.d\n")
        built = (self.directory / "m.o").stat().st_mtime
        for path in inputs:
            self.execute("make", "-q")
            os.utime(path, (built + 1, built + 1))
            self.execute("make", "-q", status=1)
            os.utime(path, (built - 1, built - 1))
        inputs[0].unlink()
        self.execute("make")

    def test_an_install_can_be_moved(self):
        self.execute("cmake", "--install", BUILD, "--prefix", "first")
        (self.directory / "first").rename(self.directory / "moved")
        (self.directory / "link").symlink_to("moved/bin/tdslc")
        self.execute("./link", "m.tdsl", "-o", "m.so")
        next(self.directory.glob("moved/**/pkgconfig")).with_name("libtdsl.a").unlink()
        self.assertIn("--runtime", self.execute("./link", "m.tdsl", "-o", "m.so", status=1).stderr)

    @unittest.skipUnless(platform.machine() == "x86_64", "it is no cross-compilation elsewhere")
    def test_the_error_for_a_missing_runtime_has_the_command_that_installs_it(self):
        self.execute("cmake", "--install", BUILD, "--prefix", "my prefix")
        for directory in list(self.directory.rglob("tdsl-runtimes")):
            shutil.rmtree(directory)
        command = ["my prefix/bin/tdslc", "m.tdsl", "-o", "m.a", "--target", "aarch64-unknown-linux-gnu"]
        suggestion = shlex.split(self.execute(*command, status=1).stderr.splitlines()[-1])
        self.assertEqual(suggestion[:2], ["make", "runtime-aarch64-linux-gnu"])
        self.execute(*suggestion, "-C", ROOT, f"BUILD={self.directory}/build", "CMAKE_FLAGS=-DCMAKE_BUILD_TYPE=None")
        self.execute(*command, "--header", "m.h")
        self.cc("main.c", "m.a", "-lm", "-static", compiler="aarch64-linux-gnu-gcc")
        self.assertEqual(self.execute("qemu-aarch64", "./a.out").stdout, "6 216")

    def test_options_that_do_not_suit_the_target(self):
        windows = ["--target", "x86_64-w64-mingw32"]
        self.assert_rejected("must end in .dll", "m.tdsl", "-o", "m.so", *windows, status=2)
        self.assert_rejected("must end in .so", "m.tdsl", "-o", "m.dll", status=2)
        self.assert_rejected("needs a Linux target", "m.tdsl", "-o", "m.o", "--device", "cuda", *windows, status=2)
        self.assert_rejected("can't be run", "run", "m.tdsl", *windows, status=2)

    @unittest.skipUnless(platform.machine() == "x86_64", "the variants are x86-64's")
    def test_variants(self):
        self.tdslc("m.tdsl", "-o", "m.s")
        for text in (b"m_scale.avx512.", b"%zmm", b"m_scale.avx2.", b"m_scale.baseline."):
            self.assertIn(text, self.read("m.s"))
        self.tdslc("m.tdsl", "-o", "m.a", "--header", "m.h")
        self.cc("main.c", "m.a", "-lm")
        for processor in ("qemu64", "Haswell"):
            self.assertEqual(self.execute("qemu-x86_64", "-cpu", processor, "./a.out").stdout, "6 216")

        self.tdslc("m.tdsl", "-o", "m.a", "--cpu", "znver3")
        self.cc("main.c", "m.a", "-lm")
        self.assertIn("compiled for avx2", self.execute("qemu-x86_64", "-cpu", "qemu64", "./a.out", status=1).stdout)

    @unittest.skipUnless(platform.machine() == "x86_64", "it is no cross-compilation elsewhere")
    def test_aarch64(self):
        target, compiler = ["--target", "aarch64-linux-gnu"], "aarch64-linux-gnu-gcc"
        self.tdslc("m.tdsl", "-o", "m.o", *target, environment={"PATH": ""})
        self.assert_rejected("can't be run", "run", "m.tdsl", *target, status=2)
        self.tdslc("m.tdsl", "-o", "m.a", "--header", "m.h", "--runtime", self.build_aarch64_runtime(), *target)
        self.cc("main.c", "m.a", "-lm", "-static", compiler=compiler)
        self.assertEqual(self.execute("qemu-aarch64", "./a.out").stdout, "6 216")
