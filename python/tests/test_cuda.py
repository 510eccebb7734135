"""CUDA tensors without a GPU: the kernels run on the simulated driver, and torch.cuda is a mock.

The simulator accepts host addresses, so a CPU tensor that claims `is_cuda` stands for a CUDA tensor. It runs work only
when something waits for it, so the mock waits for the current stream when it leaves a device.
"""

import contextlib
import copy
import ctypes
import os
import subprocess
import sys
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import tdsl
import torch
from torch.testing import assert_close

SIMULATOR = Path(os.environ.get("TDSLC", "tdslc")).absolute().with_name("simulator")
DIRECTORY = Path(__file__).parent
SINGLE_ARCHITECTURE = ["--gpu-arch", "compute_80"]


@unittest.skipUnless((SIMULATOR / "libcuda.so.1").exists(), "needs the simulated CUDA driver beside $TDSLC")
class Cuda(unittest.TestCase):
    def test_with_a_mock(self):
        """The mock changes every tensor, and the loader reads its path only once, so it needs a new process."""
        environment = os.environ | {"LD_LIBRARY_PATH": str(SIMULATOR)}
        subprocess.run([sys.executable, "-B", __file__, "MockCuda"], check=True, env=environment)


@unittest.skipUnless(__name__ == "__main__", "is run by Cuda")
class MockCuda(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.driver, context, cls.stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        non_blocking = 1
        assert cls.driver.cuInit(0) == cls.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert cls.driver.cuCtxSetCurrent(context) == 0
        assert cls.driver.cuStreamCreate(ctypes.byref(cls.stream), non_blocking) == 0

        @contextlib.contextmanager
        def use_device(device):
            yield
            assert cls.driver.cuStreamSynchronize(cls.stream) == 0

        def create_empty(*shape, device=None, empty=torch.empty, **options):
            assert str(device) == "cuda"
            return empty(*shape, **options)

        torch.Tensor.is_cuda, torch.empty, torch.cuda.device = property(lambda _: True), create_empty, use_device
        torch.cuda.current_stream = mock.Mock(return_value=SimpleNamespace(cuda_stream=cls.stream.value))
        torch.cuda.is_current_stream_capturing = mock.Mock(return_value=False)

    def test_cpu_module_compiles_for_the_tensors_device(self):
        module = tdsl.load(DIRECTORY / "autograd.tdsl", options=["--entry", "drop"])
        x = torch.ones(64, requires_grad=True)
        y = module.drop(x)
        self.assertEqual(set(y.tolist()), {0, 2})
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)
        torch.cuda.current_stream.assert_called()

    def test_unaligned_tensors_and_faults(self):
        options = [*SINGLE_ARCHITECTURE, "--entry", "descend", "--entry", "lookup"]
        module, w = tdsl.load(DIRECTORY / "functions.tdsl", device="cuda", options=options), torch.zeros(9)
        module.descend(w[1:], torch.arange(16.0)[::2], 0.5)
        assert_close(w[1:], -torch.arange(8.0))
        self.assertRaisesRegex(tdsl.CallError, "functions.tdsl:22:", module.lookup, w, torch.tensor([9]))
        assert_close(module.lookup(w, torch.tensor([8])), torch.tensor([-7.0]))

    def test_state(self):
        source, options, x = DIRECTORY / "normalization.tdsl", ["--entry", "normalize"], torch.randn(3, 4).T
        self.assertRaisesRegex(ValueError, 'device="cuda"', tdsl.load(source, options=options).normalize, x)
        module, norm = tdsl.load(source, device="cuda", options=options + SINGLE_ARCHITECTURE), torch.nn.Module()
        norm.running_mean, norm.running_var = torch.zeros(3), torch.ones(3)
        expected = torch.nn.functional.batch_norm(x, norm.running_mean, norm.running_var, training=True)
        assert_close(module.normalize(x), expected * norm.running_var)
        assert_close(copy.deepcopy(module).state_dict()["norm.running_mean"], norm.running_mean)


if __name__ == "__main__":
    unittest.main()
