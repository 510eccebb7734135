"""The workspace for the largest sizes serves every call whose sizes are each no larger."""

import ctypes
import itertools
import json
import unittest

import numpy as np
from harness import HAS_CUDA_TOOLKIT, Test, evaluate_cuda_workspace

FUNCTIONS = """
    def shorter_rows(x: f32[B, N]):
        return (x.softmax(1) * x).softmax(1).square().sum(1).cumsum(0).sum()

    def difference(x: f32[N], y: f32[M]):
        return x[M:].cumsum(0).flip(0).cumsum(0).sum() + y.sum()

    def offset(x: f32[N], start: int):
        return x[start:].cumsum(0).flip(0).cumsum(0).sum()

    def second_plan(x: f32[T, 3]):
        pairs = (x[:, None] - x).square().sum(-1).neg().exp()
        return (pairs / pairs.sum(0)).sum(1).square().sum() + (pairs / pairs.sum(1)).square().sum()
"""


def list_smaller_sizes(limits):
    """0, and a geometric series up to each limit."""
    count = 12 if len(limits) > 1 else 60
    return list(itertools.product(*({0, *np.geomspace(1, limit, count).round().astype(int)} for limit in limits)))


class Workspace(Test):
    def load(self, *options):
        self.write("m.tdsl", FUNCTIONS)
        self.tdslc("m.tdsl", "-o", "m.so", "--manifest", "m.json", *options)
        self.library = ctypes.CDLL(str(self.directory / "m.so"))
        return {function["name"]: function for function in json.loads(self.read("m.json"))["functions"]}

    def query_workspace(self, function, sizes):
        byte_count = ctypes.c_size_t()
        query = self.library[function["workspace_symbol"]]
        self.assertEqual(query(None, *map(ctypes.c_int64, sizes), ctypes.byref(byte_count)), 0)
        return byte_count.value

    def call(self, function, sizes, byte_count):
        """Returns the status of a call in a workspace of `byte_count` bytes."""
        workspace, result = np.empty(byte_count + 1, "u1"), np.empty(1, "f4")
        self.library.tdsl_set_workspace(None, ctypes.c_void_p(workspace.ctypes.data), ctypes.c_size_t(byte_count))
        values = dict(zip([*function["dims"], "start"], sizes, strict=False))
        tensors = [
            np.ones([values.get(size, size) for size in parameter["shape"]], "f4")
            for parameter in function["parameters"]
            if parameter["kind"] == "tensor"
        ]
        dim_count = len(function["dims"])
        frame = [
            *sizes[:dim_count],
            *(tensor.ctypes.data for tensor in tensors),
            *sizes[dim_count:],
            result.ctypes.data,
        ]
        return self.library[function["packed_symbol"]](None, (ctypes.c_int64 * len(frame))(*frame))

    def test_cpu(self):
        functions = self.load()
        for name, limits in [
            ("shorter_rows", (1000, 1000)),
            ("difference", (10000, 9000)),
            ("offset", (10000, 9000)),
            ("second_plan", (2000,)),
        ]:
            with self.subTest(name):
                function, smaller = functions[name], list_smaller_sizes(limits)
                byte_count = self.query_workspace(function, limits)
                self.assertEqual({self.call(function, sizes, byte_count) for sizes in smaller}, {0})
                self.assertEqual(max(self.query_workspace(function, sizes) for sizes in smaller), byte_count)
                # It is not wasteful either: some call needs more than half of it.
                self.assertTrue(any(self.call(function, sizes, byte_count // 2) for sizes in smaller))

    @unittest.skipUnless(HAS_CUDA_TOOLKIT, "there is no CUDA Toolkit")
    def test_cuda(self):
        functions = self.load("--device", "cuda", "--gpu-arch", "compute_80")
        for name, limits in [("difference", (10000, 9000)), ("second_plan", (9000,))]:
            with self.subTest(name):
                function = functions[name]
                byte_count = self.query_workspace(function, limits)
                needs = [
                    evaluate_cuda_workspace(
                        function["cuda"], **dict(zip(function["dims"], map(int, sizes), strict=True))
                    )
                    for sizes in list_smaller_sizes(limits)
                ]
                self.assertGreaterEqual(byte_count, max(needs))
                self.assertLess(byte_count, 2 * max(needs))
