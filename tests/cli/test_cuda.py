import json
import re
import struct
import unittest

from harness import HAS_CUDA_TOOLKIT, Test, evaluate_cuda_workspace

EM_CUDA = 190

ATTENTION = """
def forward(q: DTYPE[8, T, 64], k: DTYPE[8, T, 64], v: DTYPE[8, T, 64]):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)

def backward(q: DTYPE[8, T, 64, requires_grad], k: DTYPE[8, T, 64, requires_grad], v: DTYPE[8, T, 64, requires_grad]):
    F.scaled_dot_product_attention(q, k, v).square().sum().backward()
    return q.grad, k.grad, v.grad
"""


class Cuda(Test):
    def functions(self, *arguments):
        self.tdslc("m.tdsl", "--device", "cuda", "--manifest", "m.json", *arguments)
        return [function["cuda"] for function in json.loads(self.read("m.json"))["functions"]]

    def test_only_source_is_written_without_nvrtc(self):
        missing = {"TDSL_NVRTC": str(self.directory / "libnvrtc.so")}
        self.tdslc("m.tdsl", "--device", "cuda", "-o", "m.cu", "--manifest", "m.json", environment=missing)
        self.assertIn(b"__global__", self.read("m.cu"))
        for output in ("m.o", "m.so", "m.ptx", "m.cubin"):
            self.assert_rejected(
                "needs NVRTC, from the CUDA Toolkit", "m.tdsl", "--device", "cuda", "-o", output, environment=missing
            )

    @unittest.skipUnless(HAS_CUDA_TOOLKIT, "there is no CUDA Toolkit")
    def test_a_cubin_has_the_kernels_for_its_architecture(self):
        for capability, options in [(80, []), (90, ["--gpu-arch", "sm_90"])]:
            (function,) = self.functions("-o", "m.cubin", *options)
            cubin = self.read("m.cubin")
            abi, machine, flags = struct.unpack_from("<8xB9xH28xI", cubin)
            self.assertEqual((machine, flags >> (8 if abi >= 8 else 0) & 0xFF), (EM_CUDA, capability))
            symbols = self.execute("readelf", "--symbols", "--wide", "m.cubin").stdout
            launched = {step["launch"] for plan in function["plans"] for step in plan["steps"]}
            self.assertEqual(set(re.findall(r"FUNC +GLOBAL .* (\w+)$", symbols, re.MULTILINE)), launched)

    def test_only_a_host_loop_with_a_condition_waits(self):
        source = "def f(x: f32[SIZE]):\n    while x.sum() > 1:\n        x = x.sin()\n    return x\n"
        for size, waits in (("64", False), ("N", True)):
            self.write("m.tdsl", source.replace("SIZE", size))
            (function,) = self.functions("-o", "m.cu")
            self.assertEqual(function["waits"], waits)
            loops = [step for step in function["plans"][-1]["steps"] if "loop" in step]
            self.assertEqual(len(loops), int(waits))
            for loop in loops:
                self.assertEqual((loop["trip_count"], list(loop["while"])), (None, ["workspace"]))
                self.assertTrue(all("launch" in step for step in loop["steps"]))

    def test_attention_stores_no_scores(self):
        for dtype in ("f32", "bf16", "f16"):
            self.write("m.tdsl", ATTENTION.replace("DTYPE", dtype))
            for options in ([], ["-DT=16384"]):
                with self.subTest(dtype=dtype, options=options):
                    forward, backward = self.functions("-o", "m.cu", *options)
                    self.assertEqual(evaluate_cuda_workspace(forward, T=16384), 0)
                    self.assertLess(evaluate_cuda_workspace(backward, T=16384), 8 * 16384**2)  # a byte for each score
                    self.assertLessEqual(
                        evaluate_cuda_workspace(backward, T=2**20), 64 * evaluate_cuda_workspace(backward, T=16384)
                    )

    def test_bf16_attention_runs_on_tensor_cores(self):
        self.write("m.tdsl", ATTENTION.replace("DTYPE", "bf16"))
        self.functions("-o", "m.cu", "--entry", "forward")
        self.assertEqual(set(re.findall(rb"(Mma\w+)<.*>::multiply\(", self.read("m.cu"))), {b"MmaTensorOp"})

    def test_manifest_describes_the_tensor_maps_for_sm_90a(self):
        self.write("m.tdsl", "def f(x: bf16[M, 256], w: bf16[256, 1024]):\n    return x @ w\n")
        (function,) = self.functions("-o", "m.cu")
        (launch,) = function["plans"][-1]["steps"]
        self.assertEqual((launch["block"], launch["sm_90a"]["block"]), (256, 384))
        maps = [(launch["arguments"][m["argument"]], m["extents"], m["box"]) for m in launch["sm_90a"]["tensor_maps"]]
        self.assertEqual(maps, [({"tensor": "x"}, [256, "M"], [64, 128]), ({"tensor": "w"}, [1024, 256], [64, 64])])
