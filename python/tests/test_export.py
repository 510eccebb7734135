"""tdsl.export, on small modules."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import tdsl
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.blocks = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.randn(6, 8), persistent=False)
        self.scale = torch.rand(8)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        with torch.no_grad():
            scale = self.scale * torch.tensor([2.0])
        for block in self.blocks:
            heads = block(x).view(*tokens.shape, 2, 4).transpose(1, 2)
            x = x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x * scale)


class Export(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.source_path = Path(directory.name, "model.tdsl")
        self.weights_path = Path(directory.name, "model.safetensors")
        torch.manual_seed(0)

    def compile_module(self, module, example_inputs, dynamic_shapes=None):
        tdsl.export(module, example_inputs, self.source_path, dynamic_shapes)
        options = ["--bind", self.weights_path] if len(self.read_weights_header()) > 1 else []
        return tdsl.load(self.source_path, options=options).forward

    def read_weights_header(self):
        data = self.weights_path.read_bytes()
        return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])

    def test_import_does_not_load_torch(self):
        subprocess.run([sys.executable, "-c", "import sys, tdsl; assert 'torch' not in sys.modules"], check=True)

    def test_sequential_keeps_state_dict_names(self):
        module = nn.Sequential(
            nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(inplace=True), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Dropout()
        )
        module(torch.randn(4, 2, 4, 4))  # updates the running statistics
        forward = self.compile_module(module.eval(), torch.randn(2, 2, 4, 4), ({0: Dim.DYNAMIC},))
        self.assertEqual(self.read_weights_header().keys() - {"__metadata__"}, module.state_dict().keys())
        for batch_size in (1, 3):
            x = torch.randn(batch_size, 2, 4, 4)
            assert_close(forward(x), module(x))

    def test_tied_weights_constants_and_size_bounds(self):
        module = Decoder()
        dynamic_shapes = {"tokens": {0: Dim("batch"), 1: Dim("length", max=5)}}
        forward = self.compile_module(module, (torch.randint(11, (2, 3)),), dynamic_shapes)
        self.assertIn("tokens: i64[batch, length]", self.source_path.read_text())
        self.assertEqual(len(self.read_weights_header().keys() & {"head.weight", "embedding.weight"}), 1)
        for shape in ((1, 1), (3, 5)):
            tokens = torch.randint(11, shape)
            assert_close(forward(tokens), module(tokens), rtol=1e-4, atol=1e-4)
        with self.assertRaises(tdsl.CallError):
            forward(torch.randint(11, (1, 6)))

    def test_operators(self):
        def apply_operators(x):
            y = x.clone()
            y[:, torch.tensor([0, 2])] = 1 - x[:, :2]
            y[1:, ::2] *= -2
            values, indices = y.max(1)
            first, second = x.to(torch.float64).chunk(2, -1)
            masked = x.masked_fill(~(x > 0) & (x < 1), float("-inf"))
            resized = F.interpolate(x[None, None], scale_factor=2.0, mode="bilinear")
            product = torch.einsum("ij,kj->ik", x, (-2) * (x - (y - x)) ** 2)
            return values, indices, first / second, masked, resized, product, x[x > 0], x.div(2, rounding_mode="floor")

        forward = self.compile_module(Function(apply_operators), torch.randn(3, 4))
        x = torch.randn(3, 4)
        assert_close(forward(x), apply_operators(x))

    def test_branches_on_sizes_become_assertions(self):
        module = Function(lambda x: x + 1 if x.shape[0] == 1 or x.shape[1] % 2 else x * 2)
        forward = self.compile_module(module, torch.ones(2, 4), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
        assert_close(forward(torch.ones(3, 6)), torch.full((3, 6), 2.0))
        with self.assertRaises(tdsl.CallError):
            forward(torch.ones(3, 5))
        forward = self.compile_module(module, torch.zeros(2, 4), ({0: Dim.DYNAMIC},))
        with self.assertRaises(tdsl.CallError):
            forward(torch.ones(1, 4))

    def test_sizes_that_can_only_be_one_together(self):
        class Rows(nn.Module):
            def forward(self, x, table):
                return x + table[torch.arange(x.shape[0])]

        forward = self.compile_module(Rows(), (torch.ones(2), torch.ones(2)), ({0: Dim.DYNAMIC},) * 2)
        assert_close(forward(torch.ones(1), torch.ones(1)), torch.tensor([2.0]))

    def test_dynamic_int(self):
        class Offset(nn.Module):
            def forward(self, x, offset):
                return x + offset

        forward = self.compile_module(Offset(), (torch.ones(2), 3), (None, Dim.DYNAMIC))
        assert_close(forward(torch.ones(2), 0), torch.ones(2))

    def test_derived_size(self):
        module = Function(lambda x: x.view(-1, 2).sum(1))
        forward = self.compile_module(module, torch.ones(6), ({0: 2 * Dim("pair_count")},))
        assert_close(forward(torch.arange(4.0)), torch.tensor([1.0, 5.0]))

    def test_names_that_are_not_identifiers(self):
        class Branches(nn.Module):
            def __init__(self):
                super().__init__()
                names = ["a-b", "a_b", "lambda", "0", 'two\nlines "quoted" {x}']
                self.layers = nn.ModuleDict({name: Function(nn.Linear(2, 2)) for name in names})
                self.register_buffer("x", torch.randn(2))

            def forward(self, x, count):
                return sum(layer(x) for layer in self.layers.values()) * self.x * count

        module, x = Branches(), torch.randn(2)
        assert_close(self.compile_module(module, {"x": x, "count": 3})(x), module(x, 3))

    def test_unsupported_operator_reports_its_source_line(self):
        class Sampler(nn.Module):
            def forward(self, x):
                return torch._sample_dirichlet(x + 1)

        with self.assertRaisesRegex(tdsl.ExportError, r"test_export.py:\d+: .*aten._sample_dirichlet.*\n.*\(x \+ 1\)"):
            tdsl.export(Sampler(), torch.eye(2), self.source_path)
        self.assertEqual(list(self.source_path.parent.iterdir()), [])

    def test_write_to_a_buffer_is_an_error(self):
        module = nn.BatchNorm1d(2)
        with self.assertRaisesRegex(tdsl.ExportError, "writes to weights.*training mode"):
            tdsl.export(module, torch.randn(3, 2, 2), self.source_path, ({0: Dim.DYNAMIC},))
        assert_close(module.running_mean, torch.zeros(2))
