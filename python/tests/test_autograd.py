"""A backward pass through a compiled call is correct or raises."""

import copy
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tdsl
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

module = tdsl.load(Path(__file__).with_name("autograd.tdsl"))


def make_leaf(size=4):
    return torch.arange(1.0, size + 1).requires_grad_()


class AutogradTestCase(unittest.TestCase):
    def assert_backward_raises(self, output, wrt, function_name):
        message = rf"{function_name}\(\) has no backward pass"
        with self.assertRaisesRegex(NotImplementedError, message):
            torch.autograd.grad(output.sum(), wrt, retain_graph=True)
        with self.assertRaisesRegex(NotImplementedError, message):
            output.sum().backward(retain_graph=True)


class Results(AutogradTestCase):
    def test_backward_through_views_and_temporaries(self):
        for get_input in lambda x: x, lambda x: x * 1, lambda x: x[1:], lambda x: x.chunk(2)[1], lambda x: x[::2]:
            leaf = make_leaf()
            x = get_input(leaf)
            actual, expected = (x + module.square(x)).sum(), (x + x * x).sum()
            assert_close(torch.autograd.grad(actual, leaf, retain_graph=True), torch.autograd.grad(expected, leaf))

    def test_gradcheck_of_the_first_and_second_derivatives(self):
        x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), (4, 2)])
        self.assertTrue(torch.autograd.gradcheck(module.project, (x, w, 2, 0.5)))
        self.assertTrue(torch.autograd.gradgradcheck(module.project, (x, w, 2, 0.5)))
        self.assertTrue(torch.autograd.gradcheck(module.project, (x.detach(), w, 3, 0.5)))
        z, angle = torch.randn(3, dtype=torch.complex128), torch.tensor(0.3, dtype=torch.float64)
        self.assertTrue(torch.autograd.gradcheck(module.rotate, (z.requires_grad_(), angle.requires_grad_())))

    def test_backward_repeats_the_random_numbers_of_its_own_call(self):
        x = torch.ones(64, requires_grad=True)
        tdsl.manual_seed(module, 2**63 + 1)
        expected = [module.drop(x.detach()) for _ in range(3)]
        tdsl.manual_seed(module, 2**63 + 1)
        first, second = module.drop(x), module.drop(x)
        assert_close([torch.autograd.grad(y.sum(), x)[0] for y in (first, second)], expected[:2])
        assert_close([first, second, module.drop(x)], expected)

    def test_checkpoint_does_not_recompute_random_numbers(self):
        y = checkpoint(module.drop, torch.ones(64, requires_grad=True), use_reentrant=False)
        self.assertRaisesRegex(RuntimeError, "draws random numbers", y.sum().backward)

    def test_checkpoint_does_not_recompute_a_random_call_without_a_gradient(self):
        for ones in torch.ones(64), torch.ones(128)[::2], np.ones(64, np.float32):

            def apply_mask(x, ones=ones):
                return x * torch.as_tensor(module.drop(ones))

            for use_reentrant in False, True:
                y = checkpoint(apply_mask, torch.ones(64, requires_grad=True), use_reentrant=use_reentrant)
                self.assertRaisesRegex(RuntimeError, "draws random numbers", y.sum().backward)

    def test_gradient_hook_may_draw_random_numbers(self):
        x = torch.ones(64, requires_grad=True)

        def copy_with_hook(x):
            y = x * 1
            if y.requires_grad:
                y.register_hook(lambda gradient: module.drop(gradient))
            return y

        checkpoint(copy_with_hook, x, use_reentrant=True).sum().backward()
        self.assertEqual(set(x.grad.tolist()), {0, 2})

    def test_write_to_a_saved_argument_is_detected(self):
        x = make_leaf() + 1
        y = module.square(x)
        x += 1
        self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", y.sum().backward)

    def test_function_without_results_or_writes(self):
        self.assertIsNone(module.check_positive(make_leaf()))
        self.assertRaises(tdsl.CallError, module.check_positive, -make_leaf())

    def test_other_paths_still_differentiate(self):
        x = make_leaf()
        (x * module.square(x).detach()).sum().backward()
        assert_close(x.grad, x.detach() ** 2)

    def test_computed_sizes_and_integer_results(self):
        x = torch.tensor([1.0, -1, 3], requires_grad=True)
        values, index = module.select_positive(x)
        self.assertFalse(index.requires_grad)
        values.mul_(2).sum().backward()
        assert_close(x.grad, torch.tensor([2.0, 0, 2]))

    def test_tensor_passed_for_a_float(self):
        factor = torch.tensor(2.0, requires_grad=True)
        for x in torch.ones(2), np.ones(2, np.float32):
            self.assert_backward_raises(factor + module.multiply(x, factor), factor, "multiply")

    def test_untracked_calls_have_no_grad_fn(self):
        x = make_leaf()
        self.assertFalse(module.square(x.detach()).requires_grad)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                self.assertFalse(module.square(x).requires_grad)


class Writes(AutogradTestCase):
    def test_write_to_a_tensor_with_a_grad_fn(self):
        for get_view in lambda y: y, lambda y: y[1:3], lambda y: y.view(2, 2)[1]:
            x = make_leaf()
            actual, expected = x + 1, x + 1
            actual_total, expected_total = module.double_in_place(get_view(actual)), get_view(expected).mul_(2).sum()
            assert_close(actual, expected)
            losses = actual_total * actual.sum(), expected_total * expected.sum()
            assert_close(*(torch.autograd.grad(loss, x) for loss in losses))

    def test_gradcheck_with_writes_in_and_outside_no_grad(self):
        def accumulate(total, average, x):
            total, average = total.clone(), average.clone()
            return module.accumulate(total, average, x), total

        inputs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
        self.assertTrue(torch.autograd.gradcheck(accumulate, inputs))

    def test_write_to_views_of_a_tensor_without_a_grad_fn(self):
        x, output = make_leaf(), torch.zeros(2, 4)
        module.store_twice(x, output[0], output.unbind()[1])
        assert_close(output, torch.stack([x * 2, x * 3]))
        assert_close(torch.autograd.grad(output.sum(), x)[0], torch.full((4,), 5.0))

    def test_overlap_is_rejected_even_if_an_argument_is_copied(self):
        output = torch.zeros(8)
        for x, first, second in (make_leaf(), output[:4], output[2:6]), (output[::2], output[:4], torch.zeros(4)):
            self.assertRaisesRegex(tdsl.CallError, "is written, but overlaps", module.store_twice, x, first, second)

    def test_write_under_no_grad_matches_pytorch(self):
        x = make_leaf()
        y = x + 1
        saved = y * y
        with torch.no_grad():
            module.double_in_place(y)
        assert_close(torch.autograd.grad(y.sum(), x)[0], torch.ones(4))
        self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", saved.sum().backward)

    def test_write_through_detach_is_not_recorded(self):
        average = torch.zeros(4)
        module.update_average(make_leaf(), average)
        assert_close(average, torch.tensor([0.5, 1, 1.5, 2]))
        self.assertFalse(average.requires_grad)

    def test_write_to_an_inference_tensor(self):
        with torch.inference_mode():
            output = torch.ones(4)
            module.double_in_place(output)
        module.double_in_place(output)
        with self.assertRaisesRegex(RuntimeError, "'first' is an inference tensor"):
            module.store_twice(make_leaf(), output, torch.zeros(4))
        assert_close(output, torch.full((4,), 4.0))


class Training(AutogradTestCase):
    def test_step_matches_pytorch_and_keeps_parameters_as_leaves(self):
        model, x, y = torch.nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
        expected = copy.deepcopy(model)
        velocity = SimpleNamespace(weight=torch.zeros(2, 3), bias=torch.zeros(2))
        optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            loss = module.train_step(model, velocity, x, y)
            optimizer.zero_grad()
            expected_loss = torch.nn.functional.cross_entropy(expected(x), y)
            expected_loss.backward()
            optimizer.step()
            assert_close(loss, expected_loss)
        assert_close(model.state_dict(), expected.state_dict())
        self.assertTrue(model.weight.is_leaf)
        self.assertFalse(velocity.weight.requires_grad)
        model(x).sum().backward()
        assert_close(model.bias.grad, torch.full((2,), 5.0))

    def test_optimizer_without_no_grad(self):
        for w in make_leaf(2), make_leaf()[:2], make_leaf().chunk(2)[0], torch.tensor([1.0, 2, 3])[:2].requires_grad_():
            velocity = torch.zeros(2)
            for _ in range(2):
                module.apply_momentum(w, velocity, torch.ones(2))
            assert_close(w.data, torch.tensor([-1.671875, -0.96875]))
            self.assertFalse(velocity.requires_grad)

    def test_repeated_writes_to_a_chunk_of_a_leaf(self):
        leaf = make_leaf()
        chunk = leaf.chunk(2)[0]
        totals = [module.double_in_place(chunk) for _ in range(2)]
        assert_close(leaf.detach(), torch.tensor([4.0, 8, 3, 4]))
        self.assert_backward_raises(leaf + totals[1], leaf, "double_in_place")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_forward(x)
        return module.square(x)

    @staticmethod
    def jvp(ctx, tangent):
        return module.multiply(ctx.saved_tensors[0], 2) * tangent


class ForwardMode(unittest.TestCase):
    def test_dual_tensor_is_rejected_before_any_write(self):
        x = torch.ones(2)
        for mode in torch.enable_grad, torch.no_grad:
            with forward_ad.dual_level(), mode():
                dual = forward_ad.make_dual(x, torch.ones(2))
                self.assertRaisesRegex(NotImplementedError, "'x' has a tangent", module.double_in_place, dual)
                assert_close(module.square(x), torch.ones(2))

    def test_function_with_its_own_jvp(self):
        with forward_ad.dual_level():
            y = Square.apply(forward_ad.make_dual(torch.tensor([3.0]), torch.ones(1)))
            assert_close(tuple(forward_ad.unpack_dual(y)), (torch.tensor([9.0]), torch.tensor([6.0])))

    def test_function_transforms_are_correct_or_rejected(self):
        x = torch.tensor([[1.0, 2], [3, 4]])
        assert_close(torch.func.vmap(module.square)(x), x * x)
        self.assertRaises(RuntimeError, torch.func.grad(lambda x: (x + module.square(x)).sum()), x[0])
        self.assertRaises(RuntimeError, torch.func.jacfwd(lambda x: x + module.square(x)), x[0])


class Sources(AutogradTestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)
        self.source = self.directory / "model.tdsl"
        self.source.write_text("from my_gain import GAIN\ndef scale(x: f32[N]):\n    return x * GAIN\n")
        self.library_directory = self.directory / "my library"
        self.library_directory.mkdir()
        self.imported = self.library_directory / "my_gain.py"
        self.imported.write_text("GAIN = 3\n")

    def test_backward_is_that_of_the_loaded_source(self):
        self.imported.rename(self.directory / "my_gain.py")
        x, scale = make_leaf(), tdsl.load(self.source).scale
        self.source.unlink()
        (self.directory / "my_gain.py").write_text("GAIN = 4\n")
        assert_close(torch.autograd.grad(scale(x).sum(), x)[0], torch.full((4,), 3.0))

    def test_changed_input_in_another_directory_raises(self):
        source = self.directory / "sources" / "model.tdsl"
        source.parent.mkdir()
        x, scale = make_leaf(), tdsl.load(self.source.rename(source), options=["-I", self.library_directory]).scale
        self.imported.write_text("GAIN = 4\n")
        self.assertRaisesRegex(NotImplementedError, "my_gain.py has changed", scale(x).sum().backward)

    def test_changed_input_in_an_include_directory_raises(self):
        x, scale = make_leaf(), tdsl.load(self.source, options=["-I", self.library_directory]).scale
        self.imported.write_text("GAIN = 4\n")
        self.assertRaisesRegex(NotImplementedError, "my_gain.py has changed", scale(x).sum().backward)

    def test_new_file_that_hides_an_import_raises(self):
        x, scale = make_leaf(), tdsl.load(self.source, options=["-I", self.library_directory]).scale
        (self.directory / "my_gain.py").write_text("GAIN = 4\n")
        self.assertRaisesRegex(NotImplementedError, "my_gain.py has changed", scale(x).sum().backward)

    def test_shared_library_has_no_backward_pass(self):
        library, x = self.directory / "model.so", make_leaf()
        options = ["-o", library, "--cpu", "native", "-I", self.library_directory]
        subprocess.run([os.environ.get("TDSLC", "tdslc"), self.source, *options], check=True)
        self.assert_backward_raises(x + tdsl.load(library).scale(x), x, "scale")
