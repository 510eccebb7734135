"""What a call that faults prints and says, on each device."""

import re
import unittest

from harness import BUILD, HAS_CUDA_TOOLKIT, TDSLC, Test

LAYERS = """
    def embed(table, tokens):
        return F.embedding(tokens, table)

    def take_row(table, row):
        return table[row]
"""
MODEL = """
    from layers import embed, take_row

    def encode(table, tokens):
        return embed(table, tokens)

    def forward(table: f32[V, 2], tokens: i64[T]):
        return encode(table, tokens)

    def get_row(table: f32[V, 2], row: int):
        return take_row(table, row)

    def descend(x, index, depth):
        return descend(x, index, depth - 1) if depth else x[index]

    def recurse(x: f32[N], index: i64[K]):
        return descend(x, index, 20)
"""


class CpuMessages(Test):
    options = ()

    def fault(self, source, *arguments):
        """Returns what the call printed, and its message."""
        self.write("m.tdsl", source)
        environment = {"LD_LIBRARY_PATH": str(BUILD / "simulator")}
        done = self.execute(TDSLC, "run", "m.tdsl", *arguments, *self.options, status=1, environment=environment)
        return done.stdout, done.stderr.removeprefix("tdslc: error: ").removesuffix("\n")

    def test_call_sites(self):
        self.write("layers.tdsl", LAYERS)
        self.assertEqual(
            self.fault(MODEL, "--entry=forward", "table=[[1,2],[3,4]]", "tokens=[0,7,1]")[1],
            "layers.tdsl:2:12: index 7 in embedding is out of range for dim 0, of size 2"
            " (called from m.tdsl:4:12, from m.tdsl:7:12)",
        )
        self.assertRegex(
            self.fault(MODEL, "--entry=get_row", "table=[[1,2],[3,4]]", "row=-3")[1],
            r"^layers\.tdsl:5:12: .*expected -2 to 1, not -3 \(called from m\.tdsl:10:12\)$",
        )
        message = self.fault(MODEL, "--entry=recurse", "x=[1]", "index=[1]")[1]
        self.assertRegex(message, r", \.\.\., from .* from m\.tdsl:16:12\)$")
        self.assertEqual(message.count("from"), 6)

    def test_text_stays_text(self):
        self.write("a{}%s/layers.tdsl", LAYERS)
        self.write("a{}%s/middle.tdsl", "from layers import embed\ndef call(t, i):\n    return embed(t, i)\n")
        source = "from middle import call\ndef f(t: f32[V, 1], i: i64[T]):\n    return call(t, i)\n"
        self.assertIn("(called from a{}%s/middle.tdsl:3:12, ", self.fault(source, "-Ia{}%s", "t=[[1]]", "i=[1]")[1])
        source = 'def f(x: f32[N]):\n    assert x.sum() > 9, "{" + f"}} %d \\"\\\\ é {N}"\n'
        self.assertEqual(self.fault(source, "x=[1]")[1], 'm.tdsl:2:5: {} %d "\\ é 1')

    def test_long_messages_are_truncated(self):
        source = 'def f(x: f32[N]):\n    assert x.sum() > 9, " ".join(f"{N + i}" for i in range(300))\n'
        self.assertEqual(self.fault(source, "x=[1]")[1], f"m.tdsl:2:5: {' '.join(map(str, range(1, 257)))} ...")
        source = 'def f(x: f32[N]):\n    assert x.sum() > 9, f"{x.sum()}" + "a" * 5000 + f"{x}"\n'
        self.assertRegex(self.fault(source, "x=[1]")[1], r"^m\.tdsl:2:5: 1\.0a{1000,1023}$")

    def test_a_large_tensor_shows_its_first_elements(self):
        source = 'def f(n: f32[N]):\n    x = torch.arange(10 * N).view(N, 10)\n    assert n.sum() < 0, f"{x}"\n'
        message = self.fault(source, f"n={[0] * 7}")[1]
        self.assertEqual(re.findall(r"\d+", message.partition("[")[2].partition("]")[0]), [str(i) for i in range(64)])
        self.assertIn("and more, of size=(7, 10))", message)


@unittest.skipUnless(HAS_CUDA_TOOLKIT, "there is no CUDA Toolkit")
class CudaMessages(CpuMessages):
    options = ("--device=cuda", "--gpu-arch=compute_80")


class Kernels(Test):
    def get_kernels(self, source):
        """The loops of the kernels that a call which doesn't fault runs."""
        self.write("m.tdsl", source)
        names = re.findall(r"kernel (\S+):", self.tdslc("m.tdsl", "--explain-kernels"))
        functions = self.tdslc("m.tdsl", "--dump=loops").split("function ")
        return [function for function in functions if function.partition("\n")[0] in names]

    def test_a_message_leaves_the_other_kernels_as_they_are(self):
        for body in [
            "y = x * w + 1\n    assert (y > 0).all(), MESSAGE\n    return y.softmax(1)",
            "y = x.argsort(1)\n    assert (y >= w).all(), MESSAGE\n    return x.gather(1, y)",
        ]:
            source = f"def f(x: f32[B, N], w: f32[N]):\n    assert B * N > 0\n    {body}\n"
            plain = self.get_kernels(source.replace("MESSAGE", '"no"'))
            detailed = self.get_kernels(source.replace("MESSAGE", 'f"{(x * w).sum()} {y.min()} {y}"'))
            self.assertTrue(plain)
            self.assertEqual(detailed, plain)
