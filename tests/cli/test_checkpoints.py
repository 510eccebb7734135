"""Checkpoints as they are published, for --bind and for `run` alike."""

import ast
import json
import zipfile

import numpy as np
from harness import TDSLC, Test, pack, safetensors

MODEL = """
    LAYERS = 3

    class Linear:
        weight: f32[2, 2]
        bias: f32[2]

    class Model:
        h: list[Linear, LAYERS]

    def forward(model: Model, x: f32[2]):
        for layer in model.h:
            x = layer.weight @ x + layer.bias
        return x
"""
RESULT = "tensor([13.,  6.])\n"

LANGUAGE_MODEL = """
    class Embedding:
        weight: f32[2, 2]

    class Body:
        embed_tokens: Embedding

    class Model:
        model: Body
        lm_head: Embedding

    def forward(model: Model, x: f32[2]):
        return model.lm_head.weight @ model.model.embed_tokens.weight @ x
"""
SWAP = np.array([[0, 2], [1, 0]], "f4")


def create_layers(indices, prefix=""):
    layer = {"weight": SWAP, "bias": np.ones(2, "f4")}
    return {f"{prefix}h.{index}.{name}": value for index in indices for name, value in layer.items()}


class Checkpoints(Test):
    def setUp(self):
        super().setUp()
        self.write("m.tdsl", MODEL)

    def get_command_lines(self, paths):
        bound = [argument for path in paths for argument in ("--bind", path)]
        return [["run", "m.tdsl", "x=[1,2]", *given] for given in (bound, paths, [f"model={path}" for path in paths])]

    def assert_loads(self, *paths, options=(), expected=RESULT):
        for command_line in self.get_command_lines(paths):
            self.assertEqual(self.tdslc(*command_line, *options), expected, command_line)

    def assert_load_fails(self, message, *paths, options=()):
        for command_line in self.get_command_lines(paths):
            self.assert_rejected(message, *command_line, *options)

    def write_shards(self, *shards):
        weight_map = {}
        for number, tensors in enumerate(shards, 1):
            file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            self.write(f"hub/{file_name}", pack(**tensors))
            weight_map |= dict.fromkeys(tensors, file_name)
        self.write("hub/model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": weight_map}))
        return "hub/model.safetensors.index.json", *(f"hub/{name}" for name in sorted(set(weight_map.values())))

    def test_names_with_or_without_the_variable(self):
        self.write("w.safetensors", pack(**create_layers(range(3), "model.")))
        self.assert_loads("w.safetensors")
        self.write("w.safetensors", pack(**create_layers([0], "model."), **create_layers([1, 2])))
        self.assert_loads("w.safetensors")

    def test_short_names_go_to_the_first_record_that_has_them(self):
        signature = "class Cache:\n        keys: f32[2]\n\n    def forward(cache: Cache, model: Model, moment: Model, "
        self.write("m.tdsl", MODEL.replace("def forward(model: Model, ", signature))
        self.write("w.safetensors", pack(**create_layers(range(3))))
        self.assertEqual(
            self.tdslc("check", "m.tdsl", "--bind", "w.safetensors"),
            "def forward(cache: Cache, moment: Model, x: f32[2]) -> f32[2]\n",
        )

    def test_a_field_that_is_named_like_the_variable(self):
        self.write("m.tdsl", LANGUAGE_MODEL.replace("lm_head", "embed_tokens"))
        self.write("w.safetensors", pack(**{"model.embed_tokens.weight": SWAP, "embed_tokens.weight": 3 * SWAP}))
        self.assert_loads("w.safetensors", expected="tensor([ 6., 12.])\n")

    def test_extra_buffers_are_ignored(self):
        buffers = {"h.0.attn.bias": np.ones((1, 1, 4, 4), "f4"), "h.2.bn1.num_batches_tracked": np.array(7, "i8")}
        self.write("w.safetensors", pack(**create_layers(range(3)), **buffers))
        self.assert_loads("w.safetensors")

    def test_half_precision_is_widened(self):
        weights = create_layers(range(3))
        self.write("w.safetensors", pack(**{name: value.astype("f2") for name, value in weights.items()}))
        self.assert_loads("w.safetensors")
        header, data = {}, b""
        for name, value in weights.items():
            offsets = [len(data), len(data) + 2 * value.size]
            header[name] = {"dtype": "BF16", "shape": value.shape, "data_offsets": offsets}
            data += (value.view("u4") >> 16).astype("u2").tobytes()
        self.write("w.safetensors", safetensors(header, data))
        self.assert_loads("w.safetensors")

    def test_a_misspelled_field(self):
        self.write("m.tdsl", MODEL.replace("bias", "bais"))
        self.write("w.safetensors", pack(step=np.array(1, "i8"), **create_layers(range(3))))
        self.assert_load_fails(
            "3 of the 6 fields of 'model' are missing from w.safetensors; --bind-partial allows that\n"
            "  missing: model.h.0.bais, model.h.1.bais, model.h.2.bais\n"
            "  nearest unused: h.0.bias, h.1.bias, h.2.bias\n",
            "w.safetensors",
        )

    def test_part_of_a_record(self):
        self.write("w.safetensors", pack(**create_layers(range(2))))
        self.assert_load_fails("missing: model.h.2.weight, model.h.2.bias\n  nearest unused: none", "w.safetensors")
        self.assert_rejected("missing: model.h.2.weight", "bench", "m.tdsl", "w.safetensors")
        rest = ["x=[1,2]", "model.h.2.weight=[[0,2],[1,0]]", "model.h.2.bias=[1,1]"]
        self.assertEqual(self.tdslc("run", "m.tdsl", "w.safetensors", *rest), RESULT)
        self.assertEqual(self.tdslc("run", "m.tdsl", "--bind", "w.safetensors", "--bind-partial", *rest), RESULT)
        self.write("last.safetensors", pack(**create_layers([2], "model.")))
        self.assert_loads("w.safetensors", "last.safetensors")

    def test_more_layers_than_the_model(self):
        self.write("w.safetensors", pack(**create_layers(range(30))))
        self.assert_load_fails(
            "more layers than the model: it has 'h.29.weight', and the model ends at 'h.2'", "w.safetensors"
        )
        self.assert_loads("w.safetensors", options=["--bind-partial"])

        self.write("m.tdsl", MODEL + "\n    def count(h: list[Linear, 30]):\n        return h[29].bias\n")
        self.assertIn("def count() -> f32[2]", self.tdslc("check", "m.tdsl", "--bind", "w.safetensors"))

    def test_more_numbered_fields_than_the_model(self):
        self.write("m.tdsl", "class M:\n    fc1: f32[2]\ndef f(model: M, x: f32[2]):\n    return x + model.fc1\n")
        self.write("w.safetensors", pack(fc1=np.ones(2, "f4"), fc2=np.ones(2, "f4")))
        self.assert_load_fails("it has 'fc2', and the model ends at 'fc1'", "w.safetensors")

    def test_a_file_that_matches_nothing(self):
        self.write("w.safetensors", pack(**create_layers(range(3))))
        self.write("other.safetensors", pack(**create_layers(range(3), "transformer.")))
        for options in ([], ["--bind-partial"]):
            self.assert_load_fails(
                "other.safetensors has no tensor for", "w.safetensors", "other.safetensors", options=options
            )
        self.assert_rejected("its tensors: transformer.h.0.weight, ", "check", "m.tdsl", "--bind", "other.safetensors")

    def test_shards(self):
        index, *shards = self.write_shards(create_layers([0, 1]), create_layers([2]))
        self.assert_loads(index)
        self.assert_loads(*shards)
        self.tdslc("m.tdsl", "--header", "m.h", "-MD", "--bind", index)
        for path in (index, *shards):
            self.assertIn(path, self.read("m.d").decode())
        self.assert_rejected("would overwrite the input", "run", "m.tdsl", "x=[1,2]", index, "-o", shards[1])

    def test_a_missing_shard(self):
        index, first, second = self.write_shards(create_layers(range(3)), create_layers([3]))
        self.assert_load_fails("is one of 2 shards, and model-00002-of-00002.safetensors is not given", first)
        self.assert_loads(first, options=["--bind-partial"])
        self.write(second, pack(**create_layers([4])))
        self.assert_load_fails(f"{second} has no tensor 'h.3.weight', which {index} lists there", index)
        (self.directory / second).unlink()
        self.assert_load_fails(f"cannot read {second}", index, options=["--bind-partial"])

    def test_a_malformed_index(self):
        for message, text in [
            ("is not an index of shards", "{"),
            ("it has no weight_map", "[]"),
            ("entry for 'w' is not a file name", '{"weight_map": {"w": 1}}'),
        ]:
            self.write("index.json", text)
            self.assert_load_fails(message, "index.json")

    def test_a_tie_in_the_metadata(self):
        self.write("m.tdsl", LANGUAGE_MODEL)
        self.write("w.safetensors", pack({"model.embed_tokens.weight": "lm_head.weight"}, **{"lm_head.weight": SWAP}))
        self.assert_loads("w.safetensors", expected="tensor([2., 4.])\n")

    def test_tied_word_embeddings(self):
        self.write("m.tdsl", LANGUAGE_MODEL)
        self.write("hub/w.safetensors", pack(**{"model.embed_tokens.weight": SWAP}))
        self.assert_load_fails("missing: model.lm_head.weight\n", "hub/w.safetensors")
        self.write("hub/config.json", '{"model_type": "llama", "tie_word_embeddings": false}')
        self.assert_load_fails("missing: model.lm_head.weight\n", "hub/w.safetensors")
        for config in ('{"tie_word_embeddings": true}', '{"model_type": "gpt2"}'):
            self.write("hub/config.json", config)
            self.assert_loads("hub/w.safetensors", expected="tensor([2., 4.])\n")
        self.write("hub/w.safetensors", pack(**{"model.embed_tokens.weight": SWAP, "lm_head.weight": 3 * SWAP}))
        self.assert_loads("hub/w.safetensors", expected="tensor([ 6., 12.])\n")

    def test_a_tied_weight_is_in_the_object_once(self):
        self.write("m.tdsl", "def f(a: f32[N], b: f32[N], i: i64[K]):\n    return a[i] + b[i + 1]\n")
        self.write("w.safetensors", pack({"b": "a"}, a=(np.arange(1 << 18) % 1000).astype("f2")))
        self.tdslc("m.tdsl", "-o", "m.o", "--bind", "w.safetensors")
        self.assertEqual(len(self.read("m.o")) >> 20, 1)

    def get_conversion_strings(self, path):
        """The string literals of the line of Python in the error."""
        line = self.execute(TDSLC, "check", "m.tdsl", "--bind", path, status=1).stderr.splitlines()[1]
        self.assertIn("safetensors.torch.save_file(", line)
        return {node.value for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Constant)}

    def test_pickles(self):
        for path in ("it's\\a.pt", "pytorch_model.bin", "misnamed.safetensors"):
            with zipfile.ZipFile(self.directory / path, "w") as archive:
                archive.writestr("archive/data.pkl", b"\x80\x02}.")
            self.assert_load_fails("is a pickle", path)
        self.assertLessEqual({"it's\\a.pt", "it's\\a.safetensors"}, self.get_conversion_strings("it's\\a.pt"))
        self.write("legacy", b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.")
        self.assertLessEqual({"legacy", "legacy.safetensors"}, self.get_conversion_strings("legacy"))
        self.write("index.json", json.dumps({"weight_map": {"a": "pytorch_model.bin", "b": "legacy"}}))
        self.assertLessEqual({"index.json", "weight_map"}, self.get_conversion_strings("index.json"))

        self.write("safetensors.bin", pack(**create_layers(range(3))))
        self.assert_loads("safetensors.bin")
