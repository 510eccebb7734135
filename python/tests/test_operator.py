"""Loaded functions as torch.library operators: opcheck, torch.compile and state."""

import copy
import pickle
import unittest
from pathlib import Path

import tdsl
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

module = tdsl.load(Path(__file__).with_name("autograd.tdsl"))
stateful_module = tdsl.load(Path(__file__).with_name("normalization.tdsl"))


def compile_function(function, **options):
    """Inductor calls the operators as this backend does, and would add only a C++ compilation."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def create_input(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


class Opcheck(unittest.TestCase):
    def test_function_with_gradients_and_numbers(self):
        torch.library.opcheck(module.project.op, (create_input(4, 3).T, create_input(4, 2), 2, 0.5))

    def test_function_with_writes(self):
        torch.library.opcheck(module.double_in_place.op, (torch.randn(3),))

    def test_function_with_state(self):
        for function in stateful_module.transform, copy.deepcopy(stateful_module).normalize:
            torch.library.opcheck(function.op, (torch.randn(4, 3), function.state_tensor))

    def test_function_with_a_computed_size(self):
        torch.library.opcheck(module.select_positive.op, (torch.tensor([1.0, -1, 2], requires_grad=True),))


class Compile(unittest.TestCase):
    def test_values_and_gradients_at_dynamic_sizes(self):
        def compute_loss(x, w):
            y, total, _ = module.project(x.cos(), w, gain=2.0, count=2)
            return y.sum() * total.sum()

        compiled, w = compile_function(compute_loss, dynamic=True), create_input(4, 2)
        for row_count, stance in (3, "default"), (7, "fail_on_recompile"):
            x = create_input(row_count, 4)
            with torch.compiler.set_stance(stance):
                losses = compiled(x, w), compute_loss(x, w)
            assert_close(*((loss, torch.autograd.grad(loss, (x, w))) for loss in losses))

    def test_writes_with_and_without_gradients(self):
        def accumulate(total, average, x):
            return module.accumulate(total, average, x * 2).sum() + total.sum()

        for x in create_input(3), create_input(3).detach():
            outcomes = []
            for function in accumulate, compile_function(accumulate):
                total, average = torch.ones(3).double(), torch.ones(3).double()
                loss = function(total, average, x)
                outcomes.append([loss, total, average, torch.autograd.grad(loss, x) if x.requires_grad else ()])
            assert_close(*outcomes)

    def test_overlap_is_rejected(self):
        def store_into_slices(x, start):
            output = x.repeat(2)
            module.store_twice(x, output[:4], output[start : start + 4])
            return output

        for x in create_input(4, dtype=torch.float32), torch.randn(4):
            compiled = compile_function(store_into_slices, dynamic=False)
            assert_close(compiled(x, 4), torch.cat([x * 2, x * 3]))
            self.assertRaisesRegex(RuntimeError, "'first' is written, but overlaps 'second'", compiled, x, 2)

    def test_clones_do_not_overlap(self):
        def store_into_clones(x):
            first, second = x.clone(), x.clone()
            module.store_twice(x, first, second)
            return first + second

        x = create_input(4, dtype=torch.float32)
        assert_close(compile_function(store_into_clones)(x), x * 5)

    def test_checkpoint_does_not_recompute_random_numbers(self):
        for function in lambda x: module.drop(x).sin(), lambda x: x * module.drop(torch.ones(64)):
            compiled = compile_function(lambda x, function=function: checkpoint(function, x, use_reentrant=False))
            y = compiled(torch.ones(64, requires_grad=True))
            self.assertRaisesRegex(RuntimeError, "draws random numbers", y.sum().backward)

    def test_random_calls_are_not_merged(self):
        x = torch.ones(64, requires_grad=True)
        first, second = compile_function(lambda x: (module.drop(x), module.drop(x)))(x)
        self.assertFalse(torch.equal(first, second))
        assert_close(torch.autograd.grad(first.sum(), x)[0], first)

    def test_optimizer_step_with_records(self):
        layers = [torch.nn.Linear(3, 2), torch.nn.Linear(3, 2).requires_grad_(False)]
        expected_layers, x, y = copy.deepcopy(layers), torch.randn(2, 3), torch.tensor([0, 1])
        loss = compile_function(lambda: module.train_step(*layers, x, y))()
        assert_close(loss, module.train_step(*expected_layers, x, y))
        assert_close(layers[0].state_dict(), expected_layers[0].state_dict())
        self.assertRaisesRegex(NotImplementedError, "it writes 'model.weight'", loss.backward)


class State(unittest.TestCase):
    def setUp(self):
        self.module = copy.deepcopy(stateful_module)

    def test_backward_uses_the_state_from_before_each_write(self):
        norm, x, weights = torch.nn.BatchNorm1d(3), create_input(4, 3, dtype=torch.float32), torch.randn(4, 3)
        other_module, outcomes = copy.deepcopy(self.module), []
        for function in (
            lambda x: norm(x) * norm.running_var.clone(),
            self.module.normalize,
            compile_function(lambda x: other_module.normalize(x)),
        ):
            y = function(x) + function(x * 3)
            outcomes.append([y, torch.autograd.grad(y, x, weights), function(x.detach())])
        assert_close(outcomes[1:], outcomes[:1] * 2, atol=1e-4, rtol=1e-4)
        assert_close(self.module.state_dict()["norm.running_var"], norm.running_var)

    def test_write_to_the_state_before_backward_is_detected(self):
        x, state = create_input(4, 3, dtype=torch.float32), self.module.state_dict()
        expected = torch.nn.functional.linear(x, state["linear.weight"], state["linear.bias"]).sin()
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (self.module.transform(x), expected)))
        writes = [lambda: self.module.normalize(x.detach()), lambda: self.module.load_state_dict(state)]
        for write_state in [*writes, state["linear.weight"].zero_]:
            y = self.module.transform(x)
            write_state()
            self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", y.sum().backward)

    def test_pickled_pytorch_module_still_has_a_backward_pass(self):
        layer, x = torch.nn.Module(), torch.tensor([3.0], requires_grad=True)
        layer.forward = module.square
        pickle.loads(pickle.dumps(layer))(x).backward()
        assert_close(x.grad, torch.tensor([6.0]))
