"""GPT-2, with the names and layouts of its published checkpoint. The constants are those of the 124M model."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = 12
HEADS = 12
WIDTH = 768
VOCABULARY = 50257
CONTEXT = 1024

# From a layer's index and its queries, keys and values, each [batch, heads, length, -1], to the attention's result.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def attend_causally(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class TransposedLinear(nn.Module):
    """A linear layer whose weight is [inputs, outputs]. It has no initial values: load a checkpoint."""

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(input_count, output_count))
        self.bias = nn.Parameter(torch.empty(output_count))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class Attention(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.c_attn = TransposedLinear(WIDTH, 3 * WIDTH)
        self.c_proj = TransposedLinear(WIDTH, WIDTH)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.c_attn(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.c_proj(attend(self.layer, q, k, v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.c_fc = TransposedLinear(WIDTH, 4 * WIDTH)
        self.c_proj = TransposedLinear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.attn = Attention(layer)
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.mlp = Mlp()

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = x + self.attn(self.ln_1(x), attend)
        return x + self.mlp(self.ln_2(x))


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte = nn.Embedding.from_pretrained(torch.empty(VOCABULARY, WIDTH), freeze=False)
        self.wpe = nn.Embedding.from_pretrained(torch.empty(CONTEXT, WIDTH), freeze=False)
        self.h = nn.ModuleList(Block(layer) for layer in range(LAYERS))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor, start: int = 0, attend: Attend = attend_causally) -> Tensor:
        """Returns the hidden states of `tokens`, which is [batch, length] and begins at position `start`."""
        x = self.wte(tokens) + self.wpe.weight[start : start + tokens.shape[1]]
        for block in self.h:
            x = block(x, attend)
        return self.ln_f(x)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return F.linear(hidden_states, self.wte.weight)

    def compute_loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.compute_logits(self(tokens)).flatten(0, 1), targets.flatten())


class CachedDecoder:
    """Decodes one sequence with a key-value cache. Each method returns the logits of the next token."""

    def __init__(self, model: Gpt2) -> None:
        self.model = model
        self.keys = [torch.zeros(1, HEADS, CONTEXT, WIDTH // HEADS) for _ in range(LAYERS)]
        self.values = [torch.zeros(1, HEADS, CONTEXT, WIDTH // HEADS) for _ in range(LAYERS)]

    def process_prompt(self, tokens: Tensor) -> Tensor:
        """Fills the cache from position 0."""
        length = len(tokens)
        assert 1 <= length <= CONTEXT, "the prompt is empty, or longer than the context"

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.keys[layer][:, :, :length] = k
            self.values[layer][:, :, :length] = v
            return attend_causally(layer, q, k, v)

        return self.model.compute_logits(self.model(tokens[None], 0, attend)[0, -1])

    def append_token(self, token: Tensor, position: int) -> Tensor:
        """Adds `token`, of shape [1], to a cache that holds `position` tokens."""
        assert 0 <= position < CONTEXT, "the context is full"

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.keys[layer][:, :, : position + 1], self.values[layer][:, :, : position + 1]
            keys[:, :, position:] = k
            values[:, :, position:] = v
            return F.scaled_dot_product_attention(q, keys, values)

        return self.model.compute_logits(self.model(token[None], position, attend)[0, 0])
