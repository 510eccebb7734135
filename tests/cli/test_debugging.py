"""Line tables, --check-finite, the errors of `check`, the summary of --explain, and progress."""

import os
import pty
import re
import select
import subprocess

from harness import TDSLC, Test

LAYERS = """
def apply_layer(x, w):
    y = x @ w
    return y.softmax(0)

def run_layers(x: f32[B, 256], weights: list[f32[256, 256], 6]):
    for w in weights:
        x = apply_layer(x, w)
    return x
"""


class LineTables(Test):
    def setUp(self):
        super().setUp()
        self.write("helper.tdsl", "def compute_root(x):\n    return x.sqrt()\n")
        self.write(
            "m.tdsl",
            """
            from helper import compute_root

            def f(x: f32[N], y: f32[N]):
                quotient = x / y
                return compute_root(quotient)
            """,
        )

    def find_lines(self, library, mnemonic):
        """Returns the source lines of the instructions whose mnemonic matches."""
        addresses = re.findall(rf"^ *(\w+):.*\t{mnemonic}", self.execute("objdump", "-d", library).stdout, re.MULTILINE)
        locations = self.execute("addr2line", "-e", library, *addresses, input="").stdout.splitlines()
        return {os.path.basename(location.split()[0]) for location in locations}

    def test_fused_operations_keep_their_own_lines(self):
        self.tdslc("m.tdsl", "-g", "--cpu", "native", "-o", "m.so")
        self.assertIn("m.tdsl:4", self.find_lines("m.so", r"(?:vdivps|fdiv)"))
        self.assertEqual(self.find_lines("m.so", r"(?:v?sqrtps|fsqrt)"), {"helper.tdsl:2"})

    def test_line_tables_leave_the_code_unchanged(self):
        for name, options in ("plain", []), ("debug", ["-g"]):
            self.tdslc("m.tdsl", "-o", f"{name}.o", *options)
            self.execute("objcopy", "-O", "binary", "-j", ".text", f"{name}.o", f"{name}.bin")
            self.assertEqual(b".debug_line" in self.read(f"{name}.o"), bool(options))
        self.assertEqual(self.read("plain.bin"), self.read("debug.bin"))


class CheckFinite(Test):
    def run_function(self, body, *arguments, status=1):
        """The body starts on line 2. Returns the standard error of a call."""
        self.write("m.tdsl", "def f(x: f32[N, requires_grad], y: f32[N]):\n    " + "\n    ".join(body) + "\n")
        return self.execute(TDSLC, "run", "m.tdsl", "--check-finite", *arguments, status=status).stderr

    def test_first_forward_operation_is_reported(self):
        body = ["a = x.log()", "b = a / y", "return b.half().sum()"]
        for x, y, expected in [
            ("[1,-1]", "[0,0]", "m.tdsl:2:9: log() produced a NaN"),
            ("[2,2]", "[1,0]", "m.tdsl:3:9: div() produced an infinity"),
            ("[2,2]", "[1,1e-6]", "m.tdsl:4:12: half() produced an infinity"),
            ("[-1,2]", "[1,nan]", "m.tdsl:1:36: the argument 'y' has a NaN"),
        ]:
            self.assertIn(expected, self.run_function(body, f"x={x}", f"y={y}"))

    def test_backward_operation_is_reported(self):
        body = ["a = x * y", "b = a.sqrt()", "(b * 2).sum().backward()", "return x.grad"]
        message = self.run_function(body, "x=[1,0]", "y=[1,1]")
        self.assertIn("m.tdsl:3:9: the backward pass of sqrt() produced an infinity", message)

    def test_mask_is_reported_only_if_it_hides_a_whole_row(self):
        body = ["scores = x.masked_fill(y > 0, -math.inf) * 2", "scores.softmax(0)[0].backward()", "return x.grad"]
        self.assertEqual(self.run_function(body, "x=[1,2]", "y=[0,1]", status=0), "")
        self.assertIn("m.tdsl:3:5: softmax() produced a NaN", self.run_function(body, "x=[1,2]", "y=[1,1]"))

    def test_operation_in_a_run_time_loop_is_reported(self):
        body = ["z = x", "for i in range(N):", "    z = (z - y[i]).sqrt()", "z.sum().backward()", "return x.grad"]
        self.assertIn("m.tdsl:4:13: sqrt() produced a NaN", self.run_function(body, "x=[4,4]", "y=[0,3]"))
        self.assertIn("m.tdsl:4:13: the backward pass of sqrt()", self.run_function(body, "x=[4,4]", "y=[0,2]"))

    def test_top_level_statements_are_checked(self):
        self.write("m.tdsl", "x = torch.zeros(2)\nprint(x / x)\n")
        self.assert_rejected("m.tdsl:2:7: div() produced a NaN", "run", "m.tdsl", "--check-finite")


class Check(Test):
    def test_each_function_reports_its_error_once(self):
        self.write(
            "m.tdsl",
            """
            def first(x: f32[N]):
                return torch.vmap(lambda row: missing)(x)
            def valid(x: f32[N]):
                return x.sum()
            def second(x: f32[N]):
                for i in range(N):
                    x = x.view(2, 3, -1, -1)
            def third(x: f32[3], y: f32[4]):
                return x + y
            """,
        )
        diagnostics = self.execute(TDSLC, "check", "m.tdsl", status=1).stderr
        self.assertEqual(re.findall(r"m.tdsl:(\d+):\d+: error", diagnostics), ["2", "7", "9"])


class Explain(Test):
    def test_summary_precedes_the_distinct_kernels(self):
        self.write("m.tdsl", LAYERS)
        report = self.tdslc("m.tdsl", "--explain", "--cpu", "native", "-DB=512")
        summary = report.partition("\n\n")[0]
        self.assertLessEqual(len(summary.splitlines()), 24)
        self.assertRegex(summary, r"by line:\n +[5-9]\d%  m.tdsl:2  y = x @ w\n")
        self.assertRegex(summary, r"by call site:\n +100%  m.tdsl:7  x = apply_layer\(x, w\)\n")
        self.assertRegex(summary, r"largest temporary buffers.*\n +512 KiB  m.tdsl:\d  f32\[512, 256\], \d+ times\n")

        full_report = self.tdslc("m.tdsl", "--explain-kernels", "--cpu", "native", "-DB=512")
        repeat_count = sum(map(int, re.findall(r"repeated by (\d+) kernel", report)))
        self.assertGreaterEqual(repeat_count, 4)
        self.assertEqual(report.count("  kernel ") + repeat_count, full_report.count("  kernel "))

    def test_whole_buffer_copy_is_listed(self):
        self.write("m.tdsl", "def f(cache: f32[1024, 256], i: i64[1]):\n    return cache.index_put((i,), cache[:1])\n")
        expected = "1 MiB  m.tdsl:2  f32[1024, 256] from parameter cache to result 0"
        self.assertIn(expected, self.tdslc("m.tdsl", "--explain"))
        self.write("m.tdsl", "def f(cache: f32[1024, 256], i: i64[1]):\n    cache[i] = 0\n")
        self.assertIn("no whole-buffer copy", self.tdslc("m.tdsl", "--explain"))


class Progress(Test):
    def test_terminal_shows_a_line_that_is_erased(self):
        """The linker waits for its standard input to close, which makes the compilation long."""
        self.write("tools/ld", '#!/bin/sh\ncat\nPATH=${PATH#*:} exec ld "$@"\n').chmod(0o755)
        environment = os.environ | {"TERM": "xterm", "PATH": f"{self.directory}/tools:{os.environ['PATH']}"}
        controller, terminal = pty.openpty()
        self.addCleanup(os.close, controller)
        self.addCleanup(os.close, terminal)
        command, output = [TDSLC, "m.tdsl", "-o", "m.o"], b""
        with subprocess.Popen(command, cwd=self.directory, env=environment, stdin=subprocess.PIPE, stderr=terminal):
            while b"machine code" not in output and select.select([controller], [], [], 60)[0]:
                output += os.read(controller, 4096)
        while select.select([controller], [], [], 0.1)[0]:
            output += os.read(controller, 4096)
        self.assertRegex(output, rb"\rtdslc: \d+ s: generating machine code\x1b\[K\r\x1b\[K$")


class Backward(Test):
    def test_gradients_of_each_order(self):
        self.write("m.tdsl", "def f(x: f32[N], y: f32[N]):\n    print('forward')\n    return x**3 * y\n")
        values = ["x=[2]", "y=[5]", "grad1_0=[1]"]
        self.assertEqual(self.tdslc("run", "m.tdsl", "--backward", "f:y,x", *values), "tensor([8.])\ntensor([60.])\n")
        self.assertEqual(self.tdslc("run", "m.tdsl", "--backward", "f:x:y", *values, "grad2_0=[1]"), "tensor([12.])\n")

    def test_invalid_requests(self):
        self.assert_rejected("takes FUNCTION:PARAMETER", "check", "m.tdsl", "--backward", "scale", status=2)
        self.assert_rejected("exports no function 'g'", "check", "m.tdsl", "--backward", "g:x")
        self.assert_rejected(
            "'z' is not a floating-point tensor parameter", "check", "m.tdsl", "--backward", "scale:x,z"
        )
