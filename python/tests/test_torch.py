"""The package with PyTorch tensors."""

import subprocess
import sys
import unittest
from pathlib import Path

import numpy as np
import tdsl
import torch
from torch.testing import assert_close

module = tdsl.load(Path(__file__).with_name("functions.tdsl"))
SAMPLES = Path(__file__).resolve().parents[2] / "samples"

# PyTorch 2.4 has no DLPack exchange API, and its increment_version() takes a single tensor.
EMULATE_PYTORCH_2_4 = """
import torch, unittest

def increment_version(tensor, increment=torch.autograd.graph.increment_version):
    assert isinstance(tensor, torch.Tensor)
    increment(tensor)

torch.__version__ = torch.torch_version.TorchVersion("2.4.1")
torch.Tensor.__dlpack_c_exchange_api__ = None
torch.autograd.graph.increment_version = increment_version
unittest.main(None, argv=["unittest", "test_torch.Tensors", "test_autograd.Writes"])
"""


class Tensors(unittest.TestCase):
    def test_tensors_give_tensors(self):
        x = torch.randn(5, 7)
        assert_close(module.scale(x[1:]), x[1:] * 2)
        assert_close(module.positives(x), (x[x > 0], (x > 0).nonzero()))
        assert_close(module.lookup(np.float32([5, 6]), torch.tensor([1])), torch.tensor([6.0]))
        assert_close(module.prefix(torch.ones(3).double(), 2)[1], torch.tensor(2.0).double())
        assert_close(module.scale(torch.ones(0, 2)), torch.ones(0, 2))

    def test_complex_tensors_and_arrays(self):
        z, w = torch.tensor([1 + 2j]), np.complex128([3j])
        assert_close(module.rotate(z, w), z * 1j)
        np.testing.assert_array_equal(module.rotate(z.numpy(), w), z.numpy() * 1j, strict=True)
        np.testing.assert_array_equal(w, [-3j])
        assert_close(module.rotate(z.conj(), w), z.conj() * 1j)
        self.assertRaisesRegex(TypeError, "but is f64", module.rotate, np.float64([1]), w)

    def test_bf16_is_a_tensor_whatever_the_arguments(self):
        assert_close(module.narrow(np.float32([1.5])), torch.tensor([1.5]).bfloat16())

    def test_results_ignore_the_default_device(self):
        x = torch.ones(1, 1)
        with torch.device("meta"):
            self.assertEqual(module.scale(x).item(), 2)

    def test_autograd_learns_of_a_write(self):
        w = torch.nn.Parameter(torch.ones(2))
        loss = (w * w).sum()
        module.descend(w, torch.ones(2), 0.25)
        assert_close(w.data, torch.full((2,), 0.75))
        self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", loss.backward)

    def test_each_dtype_accepts_only_itself(self):
        names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
        tensors = [torch.tensor([0, 1], dtype=getattr(torch, name)) for name in names]
        assert_close(module.every_dtype(*tensors), tuple(tensor.flip(0) for tensor in tensors))
        for index, expected in enumerate(tensors):
            for other in *tensors, torch.zeros(2).bfloat16(), torch.zeros(2).cfloat():
                if other is not expected:
                    self.assertRaises(TypeError, module.every_dtype, *tensors[:index], other, *tensors[index + 1 :])

    def test_module_list_length_is_checked(self):
        stack = torch.nn.Module()
        stack.layers = torch.nn.ModuleList(torch.nn.LayerNorm(1) for _ in range(3))
        self.assertRaisesRegex(ValueError, "length 2, but has length 3", module.apply, stack, torch.ones(1))

    def test_defines(self):
        defines = {"GAIN": torch.tensor(3.0), "N": torch.tensor(1)}
        tripled = tdsl.load(Path(__file__).with_name("functions.tdsl"), defines=defines, options=["--entry", "scale"])
        assert_close(tripled.scale(torch.ones(1, 1)), torch.tensor([[3.0]]))

    def test_bad_tensors_are_named(self):
        x = torch.ones(2, 2)
        self.assertRaisesRegex(TypeError, r"'x' must be f32\[B, N\], but is f64\[2, 2\]", module.scale, x.double())
        self.assertRaisesRegex(ValueError, r"but is f32\[2\]", module.scale, x[0])
        self.assertRaisesRegex(ValueError, "'w' is not contiguous", module.descend, x[:, 0], torch.ones(2), 1)
        self.assertRaisesRegex(ValueError, "not dense", module.scale, x.to_sparse())

    def test_tensors_that_are_only_read_may_have_any_strides(self):
        x = torch.randn(4, 6)
        for view in x.T, x[::2, 1::3], x[:1].expand(3, 6), torch.tensor([[1j]]).conj().imag:
            assert_close(module.scale(view), view * 2)

    def test_meta_tensors_give_shapes(self):
        assert_close(module.scale(torch.ones(2, 3, device="meta")), torch.ones(2, 3, device="meta"))
        vectors = torch.ones(2, device="meta"), torch.ones(3, device="meta")
        self.assertRaisesRegex(ValueError, r"'gradient' must be f32\[N\]", module.descend, *vectors, 1)


class OlderPyTorch(unittest.TestCase):
    def test_pytorch_2_4_interfaces(self):
        subprocess.run([sys.executable, "-B", "-c", EMULATE_PYTORCH_2_4], check=True, cwd=Path(__file__).parent)


class Samples(unittest.TestCase):
    def output_of(self, script):
        return subprocess.run([sys.executable, SAMPLES / script], check=True, stdout=subprocess.PIPE, text=True).stdout

    def test_the_autograd_sample(self):
        self.assertIn("match PyTorch's", self.output_of("autograd/swiglu.py"))

    def test_python_prints_the_lesson_as_tdslc_does(self):
        self.assertEqual(self.output_of("lesson/lesson.tdsl"), (SAMPLES / "lesson/expected.txt").read_text())
