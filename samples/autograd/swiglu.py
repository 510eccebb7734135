"""A compiled function as a differentiable operation among PyTorch's own."""

from pathlib import Path

import tdsl
import torch

compiled = tdsl.load(Path(__file__).with_name("swiglu.tdsl"))


def main() -> None:
    layer, x = torch.nn.Linear(32, 128), torch.randn(16, 32)
    gate, up = layer(x).chunk(2, dim=1)
    ours, theirs = compiled.swiglu(gate, up), torch.nn.functional.silu(gate) * up
    gradients = [torch.autograd.grad(y.square().mean(), layer.weight, retain_graph=True) for y in (ours, theirs)]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*gradients)
    print("the values and the gradients match PyTorch's")


if __name__ == "__main__":
    main()
