import numpy as np
from harness import Test, pack, safetensors, unpack

FUNCTIONS = """
    class Linear:
        weight: f32[2, 2]
        bias: f32[2]

    class Model:
        h: list[Linear, 2]

    def layers(model: Model, x: f32[2]):
        for layer in model.h:
            x = layer.weight @ x + layer.bias
        return x

    def mixed(x: i8[B, N], keep: bool[B], shift: int, gain: float):
        return x[keep] + shift, gain * N

    def double(x: f32[N]):
        x *= 2

    def pick(x: f32[N], at: int):
        return x[at]

    def ones(x: f32[()], n: int):
        return x.expand(n - 1)
"""
MIXED = ["run", "f.tdsl", "--entry", "mixed", "shift=1", "gain=2"]


class Run(Test):
    def setUp(self):
        super().setUp()
        self.write("f.tdsl", FUNCTIONS)

    def test_division_by_a_constant_is_correctly_rounded(self):
        """For every significand. Two multiplications can't replace the division by 0.7."""
        divisors = [3, -255, 2**0.5, 0.7]
        source = f"""
            def count_errors(divisors: f32[4], special: f32[8]):
                x = torch.arange(1 << 23, 1 << 24, dtype=i32).float()
                return sum(
                    ((y / constant).view(i32) != (y / divisors[i]).view(i32)).sum()
                    for i, constant in enumerate({divisors})
                    for y in (x, special)
                )
        """
        self.write("f.tdsl", source)
        special = "special=[0, -0.0, inf, -inf, 3e38, -3e38, 1e-20, 255]"
        self.assertEqual(self.tdslc("run", "f.tdsl", f"divisors={divisors}", special), "tensor(0)\n")

    def test_literals(self):
        self.assertEqual(self.tdslc("run", "m.tdsl", "x=[1, .5, -inf,]", "w=[1,2,3e0]"), "tensor([6., 3., -inf])\n")
        self.assertEqual(self.tdslc("run", "m.tdsl", "x=[]", "w=[1,2,3]"), "tensor([])\n")
        self.assertEqual(
            self.tdslc(*MIXED, "x=[[1,2],[3,4]]", "keep=[False,True]"),
            "tensor([[4, 5]], dtype=torch.int8)\ntensor(4., dtype=torch.float64)\n",
        )

    def test_a_snippet_runs_as_it_stands(self):
        self.write("s.tdsl", "x = torch.arange(3)\nprint(x * 2, x.sum().item())\n")
        self.assertEqual(self.tdslc("run", "s.tdsl"), "tensor([0, 2, 4]) 3\n")

    def test_written_parameters(self):
        self.assertEqual(self.tdslc("run", "f.tdsl", "--entry", "double", "x=[1,2]"), "x =\ntensor([2., 4.])\n")
        self.tdslc("run", "f.tdsl", "--entry", "double", "x=[1,2]", "-o", "out.safetensors")
        np.testing.assert_array_equal(unpack(self.read("out.safetensors"))["x"], [2, 4])

    def test_bad_values(self):
        for message, *values in [
            ("needs a value for w: f32[3]", "x=[1]"),
            ("w must be f32[3], but is i64[2]", "x=[1]", "w=[1,2]"),
            ("x must be f32[N], but is i64[()]", "x=1", "w=[1,2,3]"),
            ("x must be f32[N], here f32[2], but is", "N=2", "x=[1]", "w=[1,2,3]"),
            ("no parameter or size 'y' in def scale(", "y=1"),
            ("rows differ in length", "x=[[1],[1,2]]"),
            ("not nested evenly", "x=[[1],2]"),
            ("bracket is missing", "x=[1,2"),
            ("bracket is missing", "x=[1 2]"),
            ("nested too deeply", "x=" + "[" * 10000),
            ("a .npy or .safetensors file", "x=data.csv"),
            ("absent.npy", "x=absent.npy"),
        ]:
            with self.subTest(values):
                self.assert_rejected(message, "run", "m.tdsl", *values)
        self.assert_rejected("x holds 128, which doesn't fit i8", *MIXED, "x=[[1,128]]", "keep=[True]")
        self.assert_rejected("x must be i8[B, N], but is f64", *MIXED, "x=[[1,1.5]]", "keep=[True]")
        self.assert_rejected("keep must be bool[B], here bool[1]", *MIXED, "x=[[1,2,3]]", "keep=[True,True]")
        self.assert_rejected("choose one function with --entry: layers mixed", "run", "f.tdsl")

    def test_faults_name_their_line(self):
        self.assert_rejected("f.tdsl:20:", "run", "f.tdsl", "--entry", "pick", "x=[1,2]", "at=2")
        self.assert_rejected("f.tdsl:23:", "run", "f.tdsl", "--entry", "ones", "x=1", "n=-5")

    def test_npy_as_numpy_saves_it(self):
        np.save(self.directory / "x.npy", np.asfortranarray(np.arange(8).reshape(2, 4).astype(">i8")))
        np.save(self.directory / "keep.npy", np.array([False, True]))
        self.assertIn("[[5, 6, 7, 8]]", self.tdslc(*MIXED, "x=x.npy", "keep=keep.npy"))
        self.assert_rejected("x must be f32[N], but is bool[2]", "run", "m.tdsl", "x=keep.npy", "w=[1,2,3]")
        self.assert_rejected("holds one tensor", *MIXED, "x=x.npy", "keep=keep.npy", "-o", "out.npy")

        np.save(self.directory / "w.npy", np.array([0.5, 1, 2]))
        self.tdslc("run", "m.tdsl", "x=[2,4]", "w=w.npy", "-o", "out.npy")
        np.testing.assert_array_equal(np.load(self.directory / "out.npy"), np.array([7, 14], "f4"))

    def test_a_checkpoint_gives_a_record(self):
        layer = {"weight": np.array([[0, 2], [1, 0]], "f4"), "bias": np.ones(2, "f4")}
        weights = {f"h.{i}.{name}": value for i in range(2) for name, value in layer.items()}
        self.write("w.safetensors", pack(odd=np.ones(1, "u1"), **weights))
        for given in (["w.safetensors"], ["model=w.safetensors"], ["--bind", "w.safetensors"]):
            self.assertEqual(self.tdslc("run", "f.tdsl", "--entry", "layers", "x=[1,2]", *given), "tensor([5., 6.])\n")
        self.assert_rejected("has no tensor for", "run", "m.tdsl", "w.safetensors")

    def test_bad_safetensors(self):
        def one(**changes):
            return safetensors({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]} | changes}, bytes(12))

        for message, contents in [
            ("not a safetensors file", b""),
            ("as torch.save", b"PK\3\4" + bytes(range(1, 40))),
            ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
            ("is truncated", one()[:20]),
            ("is truncated", one()[:-1]),
            ("not a JSON object", safetensors([])),
            ("lacks a dtype", one(dtype=4)),
            ("not a list of sizes", one(shape=[-3])),
            ("don't agree", one(shape=[2**62, 4])),
            ("don't agree", one(data_offsets=[-4, 8])),
            ("f32[3]", one(dtype="U32")),
            ("f32[3]", one(dtype="I32")),
        ]:
            with self.subTest(contents):
                self.write("w.safetensors", contents)
                self.assert_rejected(message, "m.tdsl", "-o", "m.o", "--bind", "w.safetensors")
                self.assert_rejected(message, "run", "m.tdsl", "x=[1]", "w.safetensors")

    def test_bench_reports_a_failed_guard(self):
        self.write("c.tdsl", "def f(x: f32[1, 32, 14, 14], w: f32[32, 32, 3, 3]):\n    return F.conv2d(x / 0, w)\n")
        self.assertIn("with the plain plan", self.tdslc("bench", "c.tdsl", "--cpu", "native"))

    def test_bench(self):
        self.assert_rejected("needs a value for N", "bench", "m.tdsl")
        *_, kernel, whole = self.tdslc("bench", "m.tdsl", "N=100000").splitlines()
        self.assertRegex(kernel, r"^scale\.\S+ +1 +[\d.]+ [num]s ")
        time, unit, rate = whole.split()[3:6]
        self.assertAlmostEqual(float(time) * {"us": 1e3, "ms": 1e6}[unit] * float(rate), 800_000, delta=200_000)
