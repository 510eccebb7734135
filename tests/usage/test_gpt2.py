"""samples/gpt2 with a tiny random model, against the same model in NumPy."""

import json
import re
import shutil
import signal
import subprocess
import sys

import numpy
from installed import ROOT, InstalledTestCase

SIZES = {"LAYERS": 2, "HEADS": 3, "WIDTH": 24, "VOCABULARY": 101, "CONTEXT": 40}
LAYERS, HEADS, WIDTH, VOCABULARY, CONTEXT = SIZES.values()

# Replaces the packages that text.py imports. A token is a decimal number, and nothing can be downloaded.
MOCK_PACKAGES = {
    "huggingface_hub": "def hf_hub_download(model, name):\n    raise SystemExit(f'downloading {model}')\n",
    "tokenizers": """
import types

class Tokenizer:
    from_file = lambda path: Tokenizer
    encode = lambda text: types.SimpleNamespace(ids=text.split())
    decode = lambda tokens: "".join(f" {token}" for token in tokens)
""",
}


def random_weights(generator):
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    block = {"ln_1": (WIDTH,), "ln_2": (WIDTH,)} | {name: (a * WIDTH, b * WIDTH) for name, (a, b) in matrices.items()}
    layers = {"ln_f": (WIDTH,)} | {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {name: generator.normal(0, 0.4, shape).astype("f").astype("d") for name, shape in shapes.items()}


def softmax(x):
    powers = numpy.exp(x - x.real.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def logits_of(weights, tokens):
    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = x - x.mean(-1, keepdims=True)
        return (
            x / numpy.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]
        )

    length = len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
    for h in (f"h.{i}" for i in range(LAYERS)):
        q, k, v = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(length, 3, HEADS, -1).transpose(1, 2, 0, 3)
        shares = softmax(q @ k.swapaxes(1, 2) / (WIDTH / HEADS) ** 0.5 - 1e9 * (1 - numpy.tri(length)))
        x = x + linear((shares @ v).swapaxes(0, 1).reshape(length, WIDTH), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(u * (1 + numpy.tanh((2 / numpy.pi) ** 0.5 * (u + 0.044715 * u**3))) / 2, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def loss_of(weights, rows):
    return -numpy.mean([numpy.log(softmax(logits_of(weights, row[:-1]))[range(len(row) - 1), row[1:]]) for row in rows])


def slope_of(weights, rows, name, index):
    """One element of the gradient, exactly, by a step along the imaginary axis."""
    moved = weights[name].astype(complex)
    moved.flat[index] += 1e-20j
    return loss_of(weights | {name: moved}, rows).imag / 1e-20


def packed(weights):
    header, data = {}, b""
    for name, array in weights.items():
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [len(data), len(data) + 4 * array.size]}
        data += array.astype("<f").tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def unpacked(content):
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    return {
        name.removeprefix("transformer."): numpy.frombuffer(content[start:][slice(*entry["data_offsets"])], "<f")
        .reshape(entry["shape"])
        .astype("d")
        for name, entry in header.items()
        if name.startswith("transformer.")
    }


def lines_of(batches):
    return "".join(" ".join(map(str, numpy.ravel(batch))) + "\n" for batch in batches)


class Gpt2(InstalledTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        built = shutil.ignore_patterns("gpt2", "*.h", "*.[od]", "*.safetensors")
        shutil.copytree(ROOT / "samples/gpt2", cls.top / "gpt2", ignore=built)
        flags = "TDSLFLAGS=--cpu native " + " ".join(f"-D {name}={size}" for name, size in SIZES.items())
        subprocess.run(["make", "--silent", flags], cwd=cls.top / "gpt2", env=cls.environment, check=True)

    def setUp(self):
        super().setUp()
        self.generator = numpy.random.default_rng(0)
        self.weights = random_weights(self.generator)
        (self.directory / "model").write_bytes(packed(self.weights))

    def tokens(self, *shape):
        return self.generator.integers(VOCABULARY, size=shape)

    def read_weights(self, name):
        return unpacked((self.directory / name).read_bytes())

    def gpt2(self, arguments, batches):
        self.write("input", lines_of(batches))
        return self.shell(f"../gpt2/gpt2 {arguments} < input")

    def assert_refused(self, command, message):
        before = {path.name: path.read_bytes() for path in self.directory.iterdir()}
        done = self.attempt(command.replace("gpt2", "../gpt2/gpt2"))
        self.assertIn(message, done.stdout)
        self.assertIn(done.returncode, (1, 2))
        self.assertEqual({path.name: path.read_bytes() for path in self.directory.iterdir()}, before)

    def test_generation(self):
        for length, count in ((1, 5), (7, CONTEXT - 6), (CONTEXT, 1)):
            prompt = self.tokens(length)
            output = self.gpt2(f"generate model {count} logits.npy 2> timing", [self.tokens(length), prompt])
            tokens = [int(word) for word in output.splitlines()[1].split()]
            expected = logits_of(self.weights, [*prompt, *tokens[:-1]])[length - 1 :]
            numpy.testing.assert_allclose(numpy.load(self.directory / "logits.npy"), expected, atol=1e-4)
            self.assertEqual(tokens, list(expected.argmax(1)))

    def test_make_uses_the_weights_of_the_named_model(self):
        for name, source in MOCK_PACKAGES.items():
            self.write(f"packages/{name}.py", source)
        self.write("my model/tokenizer.json", "")
        self.write("text", "1 2 3")
        (self.directory / "my model/model.safetensors").write_bytes(packed(self.weights))
        make = (
            f"PYTHONPATH={self.directory}/packages make --silent -C ../gpt2 --assume-old=text-packages"
            f" PYTHON='{sys.executable} -B' MODEL='{self.directory}/my model' PROMPT='1 2' COUNT=1"
        )
        self.assertIn(f"1 2 {logits_of(self.weights, [1, 2])[-1].argmax()}\n", self.shell(f"{make} generate"))
        output = self.shell(
            f"{make} train TEXT={self.directory}/text CHECKPOINT={self.directory}/tuned STEPS=1 LENGTH=2"
        )
        loss = float(re.search(r"loss (\S+),", output)[1])
        self.assertAlmostEqual(loss, loss_of(self.weights, [[1, 2, 3]]), delta=1e-4)
        self.assertIn("missing.safetensors", self.attempt(f"{make} generate WEIGHTS=missing.safetensors").stdout)

    def test_two_steps_are_adamw_on_the_true_gradient(self):
        rate, batches, history = 0.01, [self.tokens(3, CONTEXT + 1), self.tokens(3, 6)], [self.weights]
        for steps in (1, 2):
            output = self.gpt2(f"train model tuned {steps} 3 {rate}", batches)
            history.append(self.read_weights("tuned"))
        losses = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
        numpy.testing.assert_allclose(losses, list(map(loss_of, history, batches)), atol=1e-4)

        self.assertEqual(history[2].keys(), self.weights.keys())
        for name in self.weights:
            for index in (1, self.weights[name].size - 2):
                first, second = (slope_of(weights, rows, name, index) for weights, rows in zip(history, batches))
                mean, variance = (0.9 * first + second) / 1.9, (0.999 * first**2 + second**2) / 1.999
                expected = history[1][name].flat[index] * (1 - rate * 0.01) - rate * mean / (variance**0.5 + 1e-8)
                self.assertAlmostEqual(history[2][name].flat[index], expected, delta=1e-5, msg=name)

    def test_training_resumes_from_a_checkpoint(self):
        batches = [self.tokens(2, 6) for _ in range(3)]
        self.gpt2("train model expected 3 2 0.01", batches)
        self.gpt2("train model resumed 2 2 0.01", batches)
        self.gpt2("train resumed resumed 1 2 0.01", batches[2:])
        expected = self.read_weights("expected")
        numpy.testing.assert_equal(self.read_weights("resumed"), expected)
        token = self.gpt2("generate resumed 1 2> timing", [[1, 2]])
        self.assertEqual(int(token), logits_of(expected, [1, 2])[-1].argmax())

    def test_it_learns_a_batch_and_saves_on_the_way(self):
        output = self.gpt2("train model model 120 1 0.01", [self.tokens(20)] * 120)
        self.assertLess(float(re.search(r"step 120/120: loss (\S+),", output)[1]), 0.1)
        self.assertEqual(re.findall(r"saved model after step (\d+)", output), ["100", "120"])

    def test_an_interrupt_saves(self):
        command = ["../gpt2/gpt2", "train", "model", "tuned", "9", "1", "0.01"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, cwd=self.directory, text=True, **pipes) as process:
            print("1 2 3", file=process.stdin, flush=True)
            self.assertIn("step 1/9", process.stdout.readline())
            process.send_signal(signal.SIGINT)
            self.assertIn("interrupted after 1 of 9 steps", process.communicate()[1])
        self.assertEqual(self.read_weights("tuned").keys(), self.weights.keys())

    def test_a_bad_line_loses_no_earlier_step(self):
        self.gpt2("train model expected 1 1 0.01", [[1, 2, 3]])
        for line in ("1 x", "1", f"1 {VOCABULARY}"):
            self.assertEqual(
                self.attempt(f"printf '1 2 3\\n{line}\\n' | ../gpt2/gpt2 train model tuned 2 1 0.01").returncode, 1
            )
            numpy.testing.assert_equal(self.read_weights("tuned"), self.read_weights("expected"))
            (self.directory / "tuned").unlink()

    def test_a_failure_leaves_the_checkpoint_as_it_was(self):
        self.assert_refused(
            "ulimit -f 16; echo 1 2 3 | gpt2 train model model 1 1 0.01", "cannot write model: File too"
        )
        self.assert_refused("yes 1 2 3 | gpt2 train model model 50 1 1e9", "diverged")
        self.assert_refused("gpt2 train model nowhere/tuned 1 1 0.01 < /dev/null", "cannot save nowhere/tuned")

    def test_bad_input(self):
        self.assert_refused(f"echo {VOCABULARY} | gpt2 generate model 1", "out of range")
        self.assert_refused("echo | gpt2 generate model 1", "the prompt is empty")
        self.assert_refused(f"echo 1 2 | gpt2 generate model {CONTEXT}", "the context is full")
        self.assert_refused("echo hello | gpt2 generate model 1", "'hello' is not a token's number")
        self.assert_refused("echo 1 2 3 4 5 | gpt2 train model tuned 1 2 0.01", "doesn't make 2 equal rows")
        self.assert_refused("gpt2 generate model 1.5", "COUNT must be a whole number")

    def test_bad_weights(self):
        for content, message in (
            (b"not weights", "is not a safetensors file"),
            (packed(self.weights)[:-1], "is truncated"),
            (packed({}), "missing: transformer.wte.weight"),
            (packed(self.weights | {"ln_f.bias": numpy.zeros(5)}), "'ln_f.bias'"),
        ):
            (self.directory / "model").write_bytes(content)
            self.assert_refused("echo 1 | gpt2 generate model 1", message)
