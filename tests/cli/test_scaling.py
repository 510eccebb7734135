"""The cost of compiling a deep model."""

import os
import subprocess

from harness import TDSLC, Test

TRAINING_STEP = """
DEPTH = 1


class Layer:
    attention: f32[192, 64, requires_grad]
    output: f32[64, 64, requires_grad]


def step(layers: list[Layer, DEPTH], x: f32[B, T, 64], lr: float):
    for layer in layers:
        query, key, value = F.linear(F.layer_norm(x, (64,)), layer.attention).chunk(3, -1)
        x = x + F.dropout(F.linear(F.scaled_dot_product_attention(query, key, value, is_causal=True), layer.output))
    x.square().mean().backward()
    with torch.no_grad():
        for layer in layers:
            for parameter in layer:
                parameter -= lr * parameter.grad
"""


class ScalingTest(Test):
    def compile_step(self, depth):
        """Returns the object's number of functions, and the compiler's peak memory in MiB."""
        source, output = self.write("step.tdsl", TRAINING_STEP), self.directory / "step.o"
        arguments = [TDSLC, source, "-D", f"DEPTH={depth}", "-o", output]
        _, status, usage = os.wait4(os.posix_spawn(TDSLC, arguments, os.environ), 0)
        self.assertEqual(status, 0)
        symbols = subprocess.check_output(["nm", output], text=True).lower()
        return symbols.count(" t "), usage.ru_maxrss / 1024

    def test_layers_share_their_kernels(self):
        shallow_count, shallow_memory = self.compile_step(4)
        deep_count, deep_memory = self.compile_step(64)
        self.assertLessEqual(deep_count, 1.25 * shallow_count)
        self.assertLess((deep_memory - shallow_memory) / 60, 4, "MiB for each layer")
