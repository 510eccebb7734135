"""Modules that have a state."""

import copy
import gc
import importlib.util
import os
import pickle
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import tdsl
from numpy.testing import assert_allclose, assert_array_equal

TOKENS = np.array([0, 3, 4])


class State(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        directory = tempfile.TemporaryDirectory()
        cls.addClassCleanup(directory.cleanup)
        cls.library, cls.checkpoint = Path(directory.name, "state.so"), Path(directory.name, "saved.safetensors")
        source = Path(__file__).with_name("state.tdsl")
        subprocess.run([os.environ.get("TDSLC", "tdslc"), source, "-o", cls.library, "--cpu", "native"], check=True)

    def setUp(self):
        self.module, self.other = tdsl.load(self.library), tdsl.load(self.library)

    def test_state_dict_shares_memory_and_outlives_the_module(self):
        state = self.module.state_dict()
        self.assertIs(state["net.0.weight"], state["net.2.weight"])
        state["net.0.weight"][:] = 0
        state["net.2.bias"][:] = 2
        assert_array_equal(self.module.predict(TOKENS), np.full((3, 5), 2))
        self.module.train_step(TOKENS)
        self.assertEqual(self.other.state_dict()["net.call_count"], 0)
        del self.module
        gc.collect()
        self.assertEqual(state["net.call_count"], 1)

    def test_a_function_keeps_its_state_alive(self):
        expected, predict = self.module.predict(TOKENS), self.module.predict
        del self.module
        gc.collect()
        assert_array_equal(predict(TOKENS), expected)

    def test_copies_have_a_state_of_their_own(self):
        self.module.train_step(TOKENS)
        expected = self.module.predict(TOKENS)
        for create_copy in copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)):
            module, train_step = create_copy([self.module, self.module.train_step])
            assert_array_equal(module.predict(TOKENS), expected)
            train_step(TOKENS)
            self.assertEqual(module.state_dict()["net.call_count"], 2)
            self.assertEqual(self.module.state_dict()["net.call_count"], 1)

    def test_training_resumes_from_a_checkpoint(self):
        self.module.train_step(TOKENS)
        self.module.save_checkpoint(self.checkpoint)
        self.other.load_checkpoint(self.checkpoint)
        for _ in range(3):
            self.assertEqual(self.other.train_step(TOKENS), self.module.train_step(TOKENS))

    def test_load_state_dict(self):
        self.other.load_state_dict(self.module.state_dict())
        assert_array_equal(self.other.predict(TOKENS), self.module.predict(TOKENS))
        self.module.load_state_dict({"2.weight": np.zeros((4, 5)).T, "2.bias": np.arange(5, dtype=">f2")})
        self.module.load_state_dict({"offset": np.ones(2)})
        assert_array_equal(self.module.predict(TOKENS[:1]), [range(5)])
        with self.assertRaisesRegex(tdsl.CallError, "^state_dict lacks .*\n  missing: net.0.weight, net.2.weight\n"):
            self.module.load_state_dict({"2.bias": np.ones(5)})
        with self.assertRaisesRegex(TypeError, "'2.bias'"):
            self.module.load_state_dict({"2.bias": None})
        assert_array_equal(self.module.predict(TOKENS[:1]), [range(5)])
        self.module.load_state_dict({"2.bias": np.ones(5)}, strict=False)
        assert_array_equal(self.module.predict(TOKENS[:1]), np.ones((1, 5)))

    def test_a_module_without_state(self):
        module = tdsl.load(Path(__file__).with_name("functions.tdsl"))
        module.load_state_dict(module.state_dict())
        with self.assertRaisesRegex(ValueError, "has no state"):
            module.save_checkpoint(self.checkpoint)

    @unittest.skipUnless(all(map(importlib.util.find_spec, ["torch", "safetensors"])), "needs PyTorch and safetensors")
    def test_weights_pass_to_and_from_pytorch(self):
        import safetensors.torch
        import torch

        net = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Identity(), torch.nn.Linear(4, 5))
        net[2].weight = net[0].weight
        self.module.train_step(TOKENS)
        self.module.save_checkpoint(self.checkpoint)
        saved = safetensors.torch.load_file(self.checkpoint)
        net.load_state_dict({name[4:]: value for name, value in saved.items() if name.startswith("net.")})
        assert_allclose(net(torch.tensor(TOKENS)).detach(), self.module.predict(TOKENS), atol=1e-5)

        self.module.load_state_dict(net.bfloat16().state_dict())
        safetensors.torch.save_model(net, self.checkpoint)
        self.other.load_checkpoint(self.checkpoint)
        for module in (self.module, self.other):
            self.assertTrue(torch.equal(module.state_dict()["net.2.weight"], net[0].weight.float()))
