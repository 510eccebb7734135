"""model.py in PyTorch, for the benchmark's peers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from model import HEADS, LAYERS, WIDTH, CachedDecoder, Gpt2
from safetensors.torch import load_file


def load_model(path: str) -> Gpt2:
    model = Gpt2()
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model


def create_cache(length: int) -> list[torch.Tensor]:
    """Returns every layer's keys, then every layer's values."""
    return [torch.zeros(1, HEADS, length, WIDTH // HEADS) for _ in range(2 * LAYERS)]


def eager_generator(model: Gpt2) -> Callable[[list[int], int], int]:
    decoder = CachedDecoder(model)

    @torch.no_grad()
    def next_token(tokens: list[int], position: int) -> int:
        inputs = torch.tensor(tokens)
        return int((decoder.append_token(inputs, position) if position else decoder.process_prompt(inputs)).argmax())

    return next_token


class Decoder(torch.nn.Module):
    """Takes the cache and returns a longer one, as exported models do, since graphs can't write in place."""

    def __init__(self, model: Gpt2) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        start, end = past[0].shape[2], past[0].shape[2] + tokens.shape[1]
        is_visible, cache = torch.arange(end) <= torch.arange(start, end)[:, None], list(past)

        def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            keys = cache[layer] = torch.cat([past[layer], k], 2)
            values = cache[LAYERS + layer] = torch.cat([past[LAYERS + layer], v], 2)
            return F.scaled_dot_product_attention(q, keys, values, is_visible)

        return self.model.compute_logits(self.model(tokens, start, attend)[:, -1]), *cache


def compiled_generator(model: Gpt2) -> Callable[[list[int], int], int]:
    """The prompt's length is a constant to it, and only the cache's is left to run time."""
    torch._inductor.config.freezing = True
    decoder = torch.compile(Decoder(model).eval(), dynamic=False, fullgraph=True)
    past: list[torch.Tensor] = []

    @torch.no_grad()
    def next_token(tokens: list[int], position: int) -> int:
        if position == 0:
            past[:] = create_cache(0)
        else:
            for tensor in past:
                torch._dynamo.mark_dynamic(tensor, 2)
        logits, *past[:] = decoder(torch.tensor([tokens]), past)
        return int(logits.argmax())

    return next_token


def export(model: Gpt2, path: str) -> None:
    example, free = (torch.zeros(1, 5, dtype=torch.long), create_cache(7)), torch.export.Dim.DYNAMIC
    shapes = ({1: free}, [{2: free}] * len(example[1]))
    with torch.no_grad():
        torch.onnx.export(Decoder(model).eval(), example, path, dynamic_shapes=shapes, dynamo=True, verbose=False)


def trainer(model: Gpt2, rows: int, rate: float, is_compiled: bool) -> Callable[[list[int]], float]:
    compute_loss = torch.compile(model.compute_loss, fullgraph=True) if is_compiled else model.compute_loss
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)

    def step(tokens: list[int]) -> float:
        batch = torch.tensor(tokens).view(rows, -1)
        loss = compute_loss(batch[:, :-1], batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
