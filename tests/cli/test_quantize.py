"""--quantize, and products with constant integer matrices, against NumPy."""

import json
import platform
import re
import unittest

import numpy as np
from harness import BUILD, HAS_CUDA_TOOLKIT, Test, pack, safetensors, unpack

FORMATS = ("q8_0", "q4_0")
IS_X86_64 = platform.machine() == "x86_64"

MODEL = """
    class Weights:
        table: f32[75, 160]
        transposed: f16[64, 40]
        stacked: f32[96, 32]
        odd: f32[5, 33]

    def project(w: Weights, x: f32[T, 160]):
        return x @ w.table.T

    def embed(w: Weights, tokens: i64[T]):
        return F.embedding(tokens, w.table)

    def read_in_other_ways(w: Weights, x: f32[T, 160]):
        y, short = x @ w.table.T, x[:, :32]
        return (
            x[:, :64] @ w.transposed.float(),
            y[:, :-2] + y[:, 2:],
            F.linear(short, w.stacked[32:64]),
            F.linear(short, w.stacked[5:50]),
            x[0, :75] @ w.table,
            w.table.diagonal(),
            x[:, :33] @ w.odd.T,
        )
"""

# Calls m_project() on x.bin, and writes the result to y.bin.
HOST = """
    #include "m.h"
    #include <stdio.h>
    int main(void) {
        static float x[7 * 160], y[7 * 75];
        return !fread(x, sizeof x, 1, fopen("x.bin", "rb")) || m_project(NULL, 7, x, y) ||
               !fwrite(y, sizeof y, 1, fopen("y.bin", "wb"));
    }
"""

# Replaces the vpdpbusd intrinsic, as Intel's manual defines the instruction.
VPDPBUSD = """
define internal <{lanes} x i32> @vpdpbusd.{bits}(<{lanes} x i32> %sum0, {factor} %a, {factor} %b) alwaysinline {{
  %a_bytes = bitcast {factor} %a to <{count} x i8>
  %b_bytes = bitcast {factor} %b to <{count} x i8>
  %unsigned = zext <{count} x i8> %a_bytes to <{count} x i32>
  %signed = sext <{count} x i8> %b_bytes to <{count} x i32>
  %products = mul <{count} x i32> %unsigned, %signed
{steps}  ret <{lanes} x i32> %sum4
}}
"""
VPDPBUSD_STEP = """
  %term{i} = shufflevector <{count} x i32> %products, <{count} x i32> poison, <{lanes} x i32> <{mask}>
  %sum{next} = add <{lanes} x i32> %sum{i}, %term{i}
"""

BLOCK_FORMAT = """
    def multiply_blocks(nibbles: u8[40, 3, 32], scales: f32[40, 3], x: i8[T, 3, 64]):
        weights = torch.cat([nibbles & 15, nibbles >> 4], 2).int() - 7
        return ((x[:, None].int() * weights).sum(3).float() * scales).sum(2)

    def multiply_rows(rows: i16[50, 192], x: i8[T, 3, 64]):
        return x.flatten(1).int() @ rows.int().T
"""

TIED_EMBEDDING = """
    def project_all(table: bf16[4100, 96], tokens: i64[T]):
        return F.linear(F.embedding(tokens, table).float(), table.float())

    def project_last(table: bf16[4100, 96], tokens: i64[T]):
        return F.linear(F.embedding(tokens[-1:], table).float(), table.float())
"""


def quantize_blocks(blocks, weight_format):
    """The integers and the scales of GGUF's reference quantizer."""
    extreme = np.take_along_axis(blocks, abs(blocks).argmax(-1, keepdims=True), -1)
    scales = abs(extreme) / np.float32(127) if weight_format == "q8_0" else extreme / np.float32(-8)
    scaled = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    if weight_format == "q8_0":
        return np.trunc(scaled.astype("f8") + np.copysign(0.5, scaled)), scales.astype("f2")
    return np.minimum(np.trunc(scaled + np.float32(8.5)), 15).astype("f8") - 8, scales.astype("f2")


def round_weight(weight, weight_format):
    integers, scales = quantize_blocks(weight.astype("f4").reshape(len(weight), -1, 32), weight_format)
    return (integers * scales).reshape(weight.shape)


def round_input(x, weight_format, fraction_bits=0):
    blocks = x.reshape(len(x), -1, 32)
    magnitudes = abs(blocks).max(-1, keepdims=True)
    if weight_format == "q8_0":
        pair_sums = blocks[..., :16] + blocks[..., 16:]
        magnitudes = np.maximum(magnitudes, abs(pair_sums).max(-1, keepdims=True))
    scales = np.maximum(magnitudes * np.float32(1 / 127), np.float32(2**-118))
    integers = np.rint(blocks * (1 / scales) * 2**fraction_bits).astype("f8")
    return (integers * scales / 2**fraction_bits).reshape(x.shape)


def emulate_vpdpbusd(code):
    """Returns the LLVM IR with portable code for each call of the intrinsic, and with no processor named."""
    for lanes, bits, factor in re.findall(
        r"declare <(\d+) x i32> @llvm\.x86\.avx512\.vpdpbusd\.(\d+)\(.*, (<.*>)\)", code
    ):
        sizes = {"lanes": lanes, "count": 4 * int(lanes)}
        masks = [", ".join(f"i32 {4 * lane + i}" for lane in range(int(lanes))) for i in range(4)]
        steps = "".join(VPDPBUSD_STEP.format(i=i, next=i + 1, mask=mask, **sizes) for i, mask in enumerate(masks))
        code += VPDPBUSD.format(bits=bits, factor=factor, steps=steps, **sizes)
    code = re.sub(r"declare .*vpdpbusd.*\n", "", code).replace("@llvm.x86.avx512.vpdpbusd", "@vpdpbusd")
    code = re.sub(r'"(target-cpu|target-features|tune-cpu)"="[^"]*"', "", code)
    return re.sub(r"@tdsl_(check_cpu_features|cpu_level)\b", r"@mock_\1", code)


class Quantize(Test):
    def setUp(self):
        super().setUp()
        self.generator = np.random.default_rng(0)
        shapes = {"table": (75, 160), "transposed": (64, 40), "stacked": (96, 32), "odd": (5, 33)}
        self.weights = {name: self.generator.normal(0, 1, shape).astype("f4") for name, shape in shapes.items()}
        self.weights["transposed"] = self.weights["transposed"].astype("f2")
        self.weights["table"][1, :64] = [0] * 32 + [-1] * 32
        self.weights["table"][2, 32:64] = [-1] + [1] * 31
        self.x = self.generator.normal(0, 1, (7, 160)).astype("f4")
        self.x[1, :64] = [0] * 32 + [-3] * 32  # with those rows, the greatest sums of 16 bits
        self.write("m.tdsl", MODEL)
        self.write("w.safetensors", pack(**self.weights))

    def call(self, function, *options, **arguments):
        for name, value in arguments.items():
            np.save(self.directory / f"{name}.npy", value)
        values = [f"{name}={name}.npy" for name in arguments]
        self.tdslc(
            "run", "m.tdsl", "--entry", function, "--bind=w.safetensors", *options, *values, "-o", "y.safetensors"
        )
        results = unpack(self.read("y.safetensors"))
        return [results[name] for name in sorted(results)]

    def assert_close(self, actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=3e-5)

    def compute_projection(self, weight_format):
        return round_input(self.x, weight_format) @ round_weight(self.weights["table"], weight_format).T

    def check_host(self, weight_format, *command):
        self.write("x.bin", self.x.tobytes())
        self.execute(*command)
        self.assert_close(np.frombuffer(self.read("y.bin"), "f4"), self.compute_projection(weight_format).ravel())

    def compile_projection(self, weight_format, output, *options):
        self.write("main.c", HOST)
        options = ["--entry=project", "--bind=w.safetensors", f"--quantize={weight_format}", "--header=m.h", *options]
        self.tdslc("m.tdsl", "-o", output, *options)

    def test_linear_layer(self):
        for weight_format in FORMATS:
            for cpu in ("native", "baseline") if IS_X86_64 else ("native",):
                with self.subTest(weight_format=weight_format, cpu=cpu):
                    (y,) = self.call("project", f"--quantize={weight_format}", f"--cpu={cpu}", x=self.x)
                    self.assert_close(y, self.compute_projection(weight_format))

    def test_backward_pass_sees_the_same_weights(self):
        gradient = self.generator.normal(0, 1, (7, 75)).astype("f4")
        options = ["--bind=w.safetensors", "--quantize=q4_0", "--backward=project:x", "-o", "y.npy"]
        for name, value in ("x", self.x), ("gradient", gradient):
            np.save(self.directory / f"{name}.npy", value)
        self.tdslc("run", "m.tdsl", *options, "x=x.npy", "grad1_0=gradient.npy")
        self.assert_close(np.load(self.directory / "y.npy"), gradient @ round_weight(self.weights["table"], "q4_0"))

    def test_single_row_keeps_a_fraction(self):
        table = round_weight(self.weights["table"], "q8_0")
        for x in (self.x[:1], self.x[1:2]):
            (y,) = self.call("project", "--quantize=q8_0", "-DT=1", x=x)
            self.assert_close(y, round_input(x, "q8_0", fraction_bits=7) @ table.T)

    def test_embedding(self):
        tokens = np.array([74, 1, 2, 16, 0])
        for weight_format in FORMATS:
            (rows,) = self.call("embed", f"--quantize={weight_format}", tokens=tokens)
            np.testing.assert_array_equal(rows, round_weight(self.weights["table"], weight_format)[tokens])

    def test_other_reads_see_the_same_weights(self):
        for weight_format, x in zip(FORMATS, (self.x, self.x[:1])):
            table, stacked = (round_weight(self.weights[name], weight_format) for name in ("table", "stacked"))
            rounded = round_input(x, weight_format)
            y = rounded @ table.T
            expected = [
                rounded[:, :64] @ round_weight(self.weights["transposed"].T, weight_format).T,
                y[:, :-2] + y[:, 2:],
                rounded[:, :32] @ stacked[32:64].T,
                rounded[:, :32] @ stacked[5:50].T,
                x[0, :75] @ table,
                table.diagonal(),
                x[:, :33] @ self.weights["odd"].T,
            ]
            results = self.call("read_in_other_ways", f"--quantize={weight_format}", f"-DT={len(x)}", x=x)
            for actual, expected_result in zip(results, expected, strict=True):
                self.assert_close(actual, expected_result)

    def test_non_finite_input_reaches_only_its_row(self):
        self.x[2, 40], self.x[4, 0] = np.nan, np.inf
        for weight_format in FORMATS:
            (y,) = self.call("project", f"--quantize={weight_format}", x=self.x)
            self.assertEqual(np.isfinite(y).sum(1).tolist(), [75, 75, 0, 75, 0, 75, 75])

    def test_manifest_and_object_size(self):
        self.write("m.tdsl", MODEL.replace("[75,", "[16384,").replace(":75", ":16384").split("    def read_in")[0])
        self.write("w.safetensors", pack(**self.weights | {"table": np.resize(self.weights["table"], (16384, 160))}))
        self.tdslc("m.tdsl", "--bind=w.safetensors", "--quantize=q4_0", "-o", "m.o", "--manifest=m.json")
        self.assertEqual(json.loads(self.read("m.json"))["quantized"], {"format": "q4_0", "tensors": ["w.table"]})
        self.assertLess(len(self.read("m.o")), 1.15 * 16384 * 160 * 18 / 32)

    def test_bf16_tied_embedding_is_stored_once(self):
        self.write("m.tdsl", TIED_EMBEDDING)
        bits = self.generator.normal(0, 1, (4100, 96)).astype("f4").view("u4") >> 16
        table = (bits << 16).view("f4")
        entry = {"dtype": "BF16", "shape": table.shape, "data_offsets": [0, 2 * table.size]}
        self.write("w.safetensors", safetensors({"table": entry}, bits.astype("<u2").tobytes()))
        tokens = np.array([4099, 0, 17, 64])
        for function, rows in (("project_all", tokens), ("project_last", tokens[-1:])):
            (y,) = self.call(function, tokens=tokens)
            np.testing.assert_allclose(y, table[rows].astype("f8") @ table.T, rtol=1e-5, atol=1e-4)
        self.tdslc("m.tdsl", "--bind=w.safetensors", "-o", "m.o")
        self.assertLess(len(self.read("m.o")), 1.3 * 2 * table.size)

    def test_errors(self):
        self.assert_rejected("unknown format 'q5_0' for --quantize", "check", "m.tdsl", "--quantize=q5_0", status=2)
        self.assert_rejected("--quantize changes nothing", "check", "m.tdsl", "--quantize=q8_0")
        for value in (np.nan, np.inf, 1e8):
            self.weights["table"][70, 100] = value
            self.write("w.safetensors", pack(**self.weights))
            self.assert_rejected(
                "cannot quantize 'w.table'", "check", "m.tdsl", "--bind=w.safetensors", "--quantize=q8_0"
            )

    @unittest.skipUnless(IS_X86_64, "it needs a cross compiler and an emulator")
    def test_aarch64(self):
        runtime = self.build_aarch64_runtime()
        for weight_format in FORMATS:
            for cpu, has_sdot in (("cortex-a72", False), ("cortex-a76", True)):
                self.compile_projection(weight_format, "m.s", "--target=aarch64-linux-gnu", f"--cpu={cpu}", "-DT=7")
                self.assertEqual(b"sdot" in self.read("m.s"), has_sdot)
                self.compile_projection(weight_format, "m.o", "--target=aarch64-linux-gnu", f"--cpu={cpu}")
                self.cc("main.c", "m.o", runtime, "-lm", "-static", compiler="aarch64-linux-gnu-gcc")
                self.check_host(weight_format, "qemu-aarch64", "-cpu", cpu, "./a.out")

    @unittest.skipUnless(IS_X86_64, "it runs x86-64 code")
    def test_vnni_with_an_emulated_instruction(self):
        self.write(
            "mock.c", "int mock_check_cpu_features(void) { return 0; }\nint mock_cpu_level(void) { return 9; }\n"
        )
        for weight_format, cpu in (("q8_0", "znver4"), ("q4_0", "znver4"), ("q8_0", "alderlake")):
            self.compile_projection(weight_format, "m.ll", f"--cpu={cpu}")
            self.assertIn(b"vpdpbusd", self.read("m.ll"))
            self.write("m.ll", emulate_vpdpbusd(self.read("m.ll").decode()).encode())
            self.execute("clang-19", f"-I{BUILD}/include", "main.c", "mock.c", "m.ll", BUILD / "libtdsl.a", "-lm")
            self.check_host(weight_format, "./a.out")

    @unittest.skipUnless(HAS_CUDA_TOOLKIT, "it needs the CUDA simulator")
    def test_gpu_rounds_only_the_weights(self):
        np.save(self.directory / "x.npy", self.x)
        options = ["--entry=project", "--bind=w.safetensors", "--quantize=q4_0", "--device=cuda", "x=x.npy", "-oy.npy"]
        self.tdslc("run", "m.tdsl", *options, environment={"LD_LIBRARY_PATH": str(BUILD / "simulator")})
        self.assert_close(np.load(self.directory / "y.npy"), self.x @ round_weight(self.weights["table"], "q4_0").T)

    def test_block_format_in_the_language(self):
        self.write("m.tdsl", BLOCK_FORMAT)
        x = self.generator.integers(-128, 128, (9, 3, 64), "i1")
        x[0] = -128
        nibbles, scales = self.generator.integers(0, 256, (40, 3, 32), "u1"), self.x[:3, :40].T.copy()
        self.write("w.safetensors", pack(nibbles=nibbles, scales=scales))
        weights = np.concatenate([nibbles & 15, nibbles >> 4], 2).astype("i8") - 7
        (y,) = self.call("multiply_blocks", x=x)
        np.testing.assert_allclose(y, ((x[:, None] * weights).sum(3) * scales).sum(2), rtol=1e-5, atol=1e-2)
        self.assertIn(" dot ", self.tdslc("m.tdsl", "--entry=multiply_blocks", "--bind=w.safetensors", "--dump=graph"))
        for low, high in ((-127, 127), (-128, 127), (0, 255), (100, 115), (-200, 200)):
            rows = self.generator.integers(low, high + 1, (50, 192), "i2")
            rows[:2] = [[low], [high]]
            self.write("w.safetensors", pack(rows=rows))
            (y,) = self.call("multiply_rows", x=x)
            np.testing.assert_array_equal(y, x.reshape(9, -1).astype("i8") @ rows.T)
