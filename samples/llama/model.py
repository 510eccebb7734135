"""A Llama model, with the names of its published checkpoint. The constants are those of SmolLM2-135M."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = 30
WIDTH = 576
HIDDEN_WIDTH = 1536
HEADS = 9
KV_HEADS = 3
VOCABULARY = 49152
CONTEXT = 2048
ROPE_BASE = 100000.0
NORM_EPSILON = 1e-5
HEAD_WIDTH = WIDTH // HEADS

# From a layer's index and its queries, keys and values, each [heads, length, HEAD_WIDTH], to the attention's result.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# The cosines and the signed sines of the rotary embedding, each [length, 1, 2, HEAD_WIDTH // 2] or broadcast to it.
Rotation = tuple[Tensor, Tensor]


def compute_rotation(start: int, length: int) -> Rotation:
    frequencies = 1 / ROPE_BASE ** (torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    angles = torch.arange(start, start + length)[:, None, None, None] * frequencies
    return angles.cos(), angles.sin() * torch.tensor([[-1.0], [1.0]])


def rotate_heads(x: Tensor, rotation: Rotation) -> Tensor:
    """Applies the rotary embedding to `x`, which is [length, heads * HEAD_WIDTH], and moves its heads to axis 0."""
    halves = x.unflatten(1, (-1, 2, HEAD_WIDTH // 2))
    return (halves * rotation[0] + halves.flip(2) * rotation[1]).flatten(2).transpose(0, 1)


def attend_causally(_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Linear(nn.Module):
    """A linear layer with a bf16 weight and f32 arithmetic. It has no initial values: bind or load a checkpoint."""

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(output_count, input_count, dtype=torch.bfloat16))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.float())


class Attention(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.q_proj = Linear(WIDTH, WIDTH)
        self.k_proj = Linear(WIDTH, KV_HEADS * HEAD_WIDTH)
        self.v_proj = Linear(WIDTH, KV_HEADS * HEAD_WIDTH)
        self.o_proj = Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, k = rotate_heads(self.q_proj(x), rotation), rotate_heads(self.k_proj(x), rotation)
        v = self.v_proj(x).unflatten(1, (KV_HEADS, -1)).transpose(0, 1)
        return self.o_proj(attend(self.layer, q, k, v).transpose(0, 1).flatten(1))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj = Linear(WIDTH, HIDDEN_WIDTH)
        self.up_proj = Linear(WIDTH, HIDDEN_WIDTH)
        self.down_proj = Linear(HIDDEN_WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, NORM_EPSILON)
        self.self_attn = Attention(layer)
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, NORM_EPSILON)
        self.mlp = Mlp()

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = Linear(WIDTH, VOCABULARY)  # the embedding, and the output layer that is tied to it
        self.layers = nn.ModuleList(Block(layer) for layer in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH, NORM_EPSILON)

    def forward(self, tokens: Tensor, start: int, attend: Attend) -> Tensor:
        """Returns the hidden state after each of `tokens`, which begin at position `start`."""
        x, rotation = F.embedding(tokens, self.embed_tokens.weight).float(), compute_rotation(start, len(tokens))
        for block in self.layers:
            x = block(x, rotation, attend)
        return x

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.embed_tokens(self.norm(hidden))


class CachedDecoder:
    """Decodes one sequence with a key-value cache. Each method returns the logits of the next token."""

    def __init__(self, model: Llama) -> None:
        self.model = model
        self.keys = [torch.zeros(KV_HEADS, CONTEXT, HEAD_WIDTH) for _ in range(LAYERS)]
        self.values = [torch.zeros(KV_HEADS, CONTEXT, HEAD_WIDTH) for _ in range(LAYERS)]

    def process_prompt(self, tokens: Tensor) -> Tensor:
        """Fills the cache from position 0."""
        length = len(tokens)
        assert 1 <= length <= CONTEXT, "the prompt is empty, or longer than the context"

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.keys[layer][:, :length] = k
            self.values[layer][:, :length] = v
            return attend_causally(layer, q, k, v)

        return self.model.compute_logits(self.model(tokens, 0, attend)[-1])

    def append_token(self, token: Tensor, position: int) -> Tensor:
        """Adds `token`, of shape [1], to a cache that holds `position` tokens."""
        assert 0 <= position < CONTEXT, "the context is full"

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.keys[layer][:, : position + 1], self.values[layer][:, : position + 1]
            keys[:, position:] = k
            values[:, position:] = v
            return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

        return self.model.compute_logits(self.model(token, position, attend)[-1])
