"""samples/llama with a tiny random model, against the same model in NumPy."""

import json
import shutil

import numpy
from installed import ROOT, InstalledTestCase

SIZES = {"LAYERS": 2, "WIDTH": 64, "HIDDEN_WIDTH": 96, "HEADS": 4, "KV_HEADS": 2, "VOCABULARY": 101, "CONTEXT": 24}
LAYERS, WIDTH, HIDDEN_WIDTH, HEADS, KV_HEADS, VOCABULARY, CONTEXT = SIZES.values()
HEAD_WIDTH = WIDTH // HEADS


def create_bf16_weights(generator):
    kv_shape = (KV_HEADS * HEAD_WIDTH, WIDTH)
    block = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "mlp.down_proj": (WIDTH, HIDDEN_WIDTH)}
    block |= {f"self_attn.{name}_proj": kv_shape if name in "kv" else (WIDTH, WIDTH) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": (HIDDEN_WIDTH, WIDTH) for name in ("gate", "up")}
    shapes = {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in block.items()}
    shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    weights = {name: generator.normal(len(shape) == 1, 0.1, shape).astype("<f") for name, shape in shapes.items()}
    return {name: (weight.view("<u4") & 0xFFFF0000).view("<f") for name, weight in weights.items()}


def serialize_as_bf16(weights):
    header, data = {}, b""
    for name, weight in weights.items():
        offsets = [len(data), len(data) + 2 * weight.size]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": offsets}
        data += (weight.view("<u4") >> 16).astype("<u2").tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def compute_logits(weights, tokens):
    def normalize(x, name):
        return x / numpy.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def project_heads(x, name):
        heads = (x @ weights[name].T).reshape(len(x), -1, HEAD_WIDTH).swapaxes(0, 1)
        return heads.repeat(HEADS // len(heads), 0)

    def to_rotated_pairs(heads):
        angles = numpy.outer(range(len(tokens)), 1e5 ** -(numpy.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))
        return (heads[..., : HEAD_WIDTH // 2] + 1j * heads[..., HEAD_WIDTH // 2 :]) * numpy.exp(1j * angles)

    x = weights["embed_tokens"][tokens].astype("d")
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        q, k, v = (
            project_heads(normalize(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{n}_proj") for n in "qkv"
        )
        scores = (to_rotated_pairs(q) @ to_rotated_pairs(k).conj().swapaxes(1, 2)).real / HEAD_WIDTH**0.5
        powers = numpy.tril(numpy.exp(scores))
        attended = (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, WIDTH)
        x = x + attended @ weights[f"{layer}.self_attn.o_proj"].T
        normalized = normalize(x, f"{layer}.post_attention_layernorm")
        gate, up = (normalized @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + gate / (1 + numpy.exp(-gate)) * up @ weights[f"{layer}.mlp.down_proj"].T
    return normalize(x, "norm") @ weights["embed_tokens"].T


class Llama(InstalledTestCase):
    def run_host(self, command, tokens):
        return self.shell(f"echo {' '.join(map(str, tokens))} | ./llama-{command}")

    def test_formats(self):
        generator = numpy.random.default_rng(0)
        weights, tokens = create_bf16_weights(generator), generator.integers(VOCABULARY, size=CONTEXT).tolist()
        built = shutil.ignore_patterns("llama-*", "*.[oh]", "*.safetensors")
        shutil.copytree(ROOT / "samples/llama", self.directory, ignore=built, dirs_exist_ok=True)
        (self.directory / "tiny.safetensors").write_bytes(serialize_as_bf16(weights))
        flags = " ".join(f"-D {name}={size}" for name, size in SIZES.items())
        self.shell(f"make llama-bf16 llama-q8_0 WEIGHTS=tiny.safetensors TDSLFLAGS='--cpu native {flags}'")

        expected = compute_logits(weights, tokens)
        for weight_format, tolerance in (("bf16", 1e-4), ("q8_0", 0.1)):
            for prompt_length in (1, 13):
                self.run_host(f"{weight_format} score {prompt_length} logits.npy", tokens)
                actual = numpy.load(self.directory / "logits.npy")
                numpy.testing.assert_allclose(actual, expected[prompt_length - 1 :], atol=tolerance)

        numpy.save(self.directory / "windows.npy", [tokens, tokens])
        losses = numpy.log(numpy.exp(expected[:-1]).sum(1)) - expected[range(CONTEXT - 1), tokens[1:]]
        score = f"tdslc run score.tdsl --entry compute_losses --bind tiny.safetensors {flags} windows=windows.npy"
        for options, logit_tolerance in (("", 1e-4), ("--quantize q8_0", 0.1)):
            self.shell(f"{score} {options} -o losses.npy")
            actual = numpy.load(self.directory / "losses.npy")
            # A loss is a difference of two terms, each of which has the error of a logit.
            numpy.testing.assert_allclose(actual, [losses, losses], atol=2 * logit_tolerance)

        greedy = [int(word) for word in self.run_host("bf16 generate 10 0", tokens[:5]).split()]
        self.assertEqual(greedy, compute_logits(weights, tokens[:5] + greedy[:-1])[4:].argmax(1).tolist())
        self.assertEqual(self.run_host(f"bf16 generate 10 0 {greedy[0]}", tokens[:5]), "")
        self.assertNotEqual([int(word) for word in self.run_host("bf16 generate 10 50", tokens[:5]).split()], greedy)
        self.assertIn("the context is full", self.attempt("echo 1 | ./llama-bf16 generate 99 0").stdout)
