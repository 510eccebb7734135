"""The package with NumPy arrays."""

import enum
import gc
import inspect
import json
import math
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import tracemalloc
import unittest
import unittest.mock
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tdsl
from numpy.testing import assert_array_equal

SOURCE = Path(__file__).with_name("functions.tdsl")
TDSLC = os.environ.get("TDSLC", "tdslc")
module = tdsl.load(SOURCE)


def floats(*values):
    return np.array(values, np.float32)


class Calls(unittest.TestCase):
    def test_sizes_come_from_the_shapes(self):
        for shape in (2, 3), (0, 5), (700, 300):
            x = np.random.default_rng(0).random(shape, np.float32)
            assert_array_equal(module.scale(x), x * 2, strict=True)
        assert_array_equal(module.interleave(np.int32([1, 2]), np.int32([0, 10, 0, 20, 0])), [11, 22])

    def test_writes_reach_the_callers_array(self):
        memory = floats(9, 1, 2, 9)
        self.assertIsNone(module.descend(memory[1:3], rate=0.5, gradient=floats(4, 2)))
        assert_array_equal(memory, [9, -1, 1, 9])

    def test_no_array_is_copied(self):
        w, gradient = np.zeros(1 << 20, np.float32), np.ones(1 << 20, np.float32)
        tracemalloc.start()
        module.descend(w, gradient, 1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        self.assertLess(peak, 2000)

    def test_an_int_gives_a_size(self):
        head, total = module.prefix(np.array([1.0, 2.0, 4.0]), 2)
        assert_array_equal(head, [1, 2])
        self.assertEqual((total.shape, total), ((), 3))

    def test_computed_sizes(self):
        values, places = module.positives(floats([1, -2], [0, 4]))
        assert_array_equal(values, [1, 4])
        assert_array_equal(places, [[0, 0], [1, 1]])

    def test_a_record_is_any_object_with_its_fields(self):
        layers = [SimpleNamespace(weight=floats(1), gain=2), SimpleNamespace(weight=floats(10), gain=3)]
        stack = SimpleNamespace(layers=layers)
        assert_array_equal(module.apply(stack, floats(100)), [132])
        assert_array_equal(layers[1].weight, [30])
        layers[1].weight = np.ones(1)
        self.assertRaisesRegex(TypeError, "'stack.layers.1.weight' must be f32", module.apply, stack, floats(1))
        self.assertRaisesRegex(AttributeError, "'layers'", module.apply, layers, floats(1))

    def test_every_dtype(self):
        arrays = [np.array([0, 1], dtype) for dtype in ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8")]
        for array, result in zip(arrays, module.every_dtype(*arrays), strict=True):
            assert_array_equal(result, array[::-1], strict=True)

    def test_seeding(self):
        tdsl.manual_seed(module, 5)
        first, second = module.noise(), module.noise()
        tdsl.manual_seed(module, 5)
        assert_array_equal(module.noise(), first)
        self.assertFalse((first == second).any())

    def test_threads(self):
        with ThreadPoolExecutor(8) as pool:
            sums = pool.map(lambda i: module.scale(np.full((256, 256), i, np.float32)).mean(), range(200))
        self.assertEqual(list(sums), list(range(0, 400, 2)))

    def test_nothing_leaks(self):
        table, good, bad = floats(1, 2), np.array([1]), np.array([2])

        def call_often():
            for _ in range(1000):
                module.lookup(table, good)
                module.positives(table[None])
                for indices in bad, table, None:
                    self.assertRaises((tdsl.CallError, TypeError), module.lookup, table, indices)
            gc.collect()
            return sys.getallocatedblocks(), sys.getrefcount(table)

        (blocks, references), (later_blocks, later_references) = call_often(), call_often()
        self.assertEqual(later_references, references)
        self.assertLess(later_blocks - blocks, 500)

    def test_help(self):
        self.assertEqual(module.scale.__doc__, "Multiplies by the gain.")
        self.assertEqual(str(inspect.signature(module.descend)), "(w, gradient, rate)")


class Refusals(unittest.TestCase):
    def test_bad_arguments_are_named(self):
        w, frozen, misaligned = floats(1, 2), floats(1, 2), np.zeros(9, np.uint8)[1:].view(np.float32)
        frozen.flags.writeable = False
        cases = [
            ((w, np.ones(2), 1), TypeError, "'gradient' must be f32[N], but is f64[2]"),
            ((w, w.astype(">f4"), 1), TypeError, "'gradient' must be f32[N], but is >f4[2]"),
            ((w, [1], 1), TypeError, "'gradient' must be f32[N], as a NumPy array or a PyTorch tensor, but is list"),
            ((w, floats(1), 1), ValueError, "'gradient' must be f32[N], which here is f32[2], but is f32[1]"),
            ((w, floats([1, 2]), 1), ValueError, "'gradient' must be f32[N], but is f32[1, 2]"),
            ((w[::-1], frozen, 1), ValueError, "'w' is not contiguous: pass numpy.ascontiguousarray() of it"),
            ((frozen, w, 1), ValueError, "'w' is read-only, and the function writes to it"),
            ((misaligned, w, 1), ValueError, "'w' is not aligned to its elements: pass its .copy()"),
            ((w, frozen, "fast"), TypeError, "'rate' must be float, but is str"),
            ((w, frozen), TypeError, "descend() is missing the argument 'rate'"),
            ((w, frozen, 1, 2), TypeError, "descend() takes 3 arguments, but was given 4"),
        ]
        for arguments, kind, message in cases:
            with self.subTest(message), self.assertRaises(kind) as caught:
                module.descend(*arguments)
            self.assertEqual(str(caught.exception), message)
        self.assertRaisesRegex(TypeError, "has no parameter 'lr'", module.descend, w, frozen, lr=1)
        self.assertRaisesRegex(TypeError, "was given 'w' twice", module.descend, w, frozen, w=w)
        self.assertRaisesRegex(TypeError, "'count' must be int, but is float", module.prefix, np.ones(2), 1.5)
        self.assertRaisesRegex(ValueError, r"here is i32\[3\]", module.interleave, np.int32([1]), np.int32([1, 2]))
        assert_array_equal(w, [1, 2])

    def test_list_lengths_are_checked(self):
        x = floats(1)

        def sum_lists(rows=([x, x], (x, x)), extras=(), terms=(x, x)):
            return module.sum_lists(SimpleNamespace(rows=rows, extras=extras), terms)

        assert_array_equal(sum_lists(terms=floats([2], [3])), [9])
        for arguments, kind, message in [
            ({"terms": [x] * 3}, ValueError, "'terms' must be a list of length 2, but has length 3"),
            ({"terms": [x]}, ValueError, "'terms' must be a list of length 2, but has length 1"),
            ({"terms": None}, TypeError, "'terms' must be a list of length 2, but is NoneType"),
            ({"rows": [[x, x]] * 3}, ValueError, "'grid.rows' must be a list of length 2, but has length 3"),
            ({"rows": [[x, x], [x] * 3]}, ValueError, "'grid.rows.1' must be a list of length 2, but has length 3"),
            ({"extras": [x]}, ValueError, "'grid.extras' must be a list of length 0, but has length 1"),
        ]:
            with self.subTest(message), self.assertRaises(kind) as caught:
                sum_lists(**arguments)
            self.assertEqual(str(caught.exception), message)

        layers = [SimpleNamespace(weight=floats(1), gain=2) for _ in range(3)]
        self.assertRaisesRegex(ValueError, "'stack.layers'", module.apply, SimpleNamespace(layers=layers), x)
        assert_array_equal(layers[0].weight, [1])

    def test_a_status_is_raised(self):
        with self.assertRaisesRegex(tdsl.CallError, r"functions.tdsl:22:") as caught:
            module.lookup(floats(1, 2), np.array([2]))
        self.assertEqual(pickle.loads(pickle.dumps(caught.exception)).status, 3)
        w = floats(1, 2)
        self.assertRaisesRegex(tdsl.CallError, "'w' is written, but overlaps 'gradient'", module.descend, w, w, 1)


class Loading(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)

    def test_defines(self):
        tripled = tdsl.load(SOURCE, defines={"GAIN": 3, "N": 1}, options=["--entry", "scale"])
        assert_array_equal(tripled.scale(floats([1])), [[3]])
        self.assertRaisesRegex(ValueError, r"must be f32\[B, 1\]", tripled.scale, floats([1, 2]))

    def test_defines_are_formatted_by_value(self):
        source = self.directory / "model.tdsl"
        cases = [
            (np.int64(3), "3"),
            (np.float32(0.5), "0.5"),
            (np.float64(1e-7), "1e-7"),
            (np.bool_(True), "True"),
            (-math.inf, "-math.inf"),
            (np.str_("it's\n\\"), r""" "it's\n\\" """),
            (enum.IntEnum("Size", "SMALL").SMALL, "1"),
            (Path("a/b"), "'a/b'"),
            ((np.int8(1),), "(1,)"),
            ({np.str_("k"): [np.uint16(2), None]}, "{'k': [2, None]}"),
            (np.arange(2), "[0, 1]"),
            (np.float16, "torch.float16"),
            (np.dtype("?"), "torch.bool"),
        ]
        defines = {f"C{index}": value for index, (value, _) in enumerate(cases)} | {"NAN": np.float32("nan")}
        comparisons = "".join(f"C{index} == {expected}, " for index, (_, expected) in enumerate(cases))
        constants = "".join(f"{name} = 0\n" for name in defines)
        source.write_text(f"{constants}def compare():\n    return {comparisons}NAN != NAN\n")
        self.assertEqual(tdsl.load(source, defines=defines).compare(), (True,) * len(defines))
        self.assertRaisesRegex(
            TypeError, r"defines\['C0'\] contains a complex", tdsl.load, source, defines={"C0": [1j]}
        )

    def test_bound_lists_need_not_be_passed(self):
        source, weights = self.directory / "model.tdsl", self.directory / "weights.safetensors"
        source.write_text("def add(x: f32[1], terms: list[f32[1], 1]):\n    return x + terms[0]\n")
        header = json.dumps({"terms.0": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
        weights.write_bytes(len(header).to_bytes(8, "little") + header + floats(2).tobytes())
        assert_array_equal(tdsl.load(source, options=["--bind", weights]).add(floats(1)), [3])

    def test_a_stale_manifest_is_not_read(self):
        source, library = self.directory / "model.tdsl", self.directory / "model.so"
        modules = []
        for cast, options in ("float", ["--manifest", library.with_suffix(".json")]), ("int", []):
            source.write_text(f"def convert(x: f32[N]):\n    return x.{cast}() + 1\n")
            subprocess.run([TDSLC, source, "-o", library, *options], check=True)
            modules.append(tdsl.load(library))
        assert_array_equal(modules[0].convert(floats(1)), floats(2), strict=True)
        assert_array_equal(modules[1].convert(floats(1)), np.int32([2]), strict=True)

    def test_types_are_importable_in_both_languages(self):
        source = self.directory / "model.tdsl"
        source.write_text(
            "from tdsl import f32, i64, requires_grad\n"
            "def convert(x: f32[2, requires_grad]) -> i64[2]:\n    return x.to(i64)\n"
        )
        assert_array_equal(tdsl.load(source).convert(floats(1.5, 2)), [1, 2])
        self.assertEqual(runpy.run_path(source)["convert"].__annotations__, {"x": tdsl.f32, "return": tdsl.i64})

    def test_a_foreign_library_is_rejected(self):
        self.assertRaisesRegex(OSError, "does not export 'tdsl_", tdsl.load, tdsl._call.__file__)

    def test_a_compile_error_is_raised(self):
        source = self.directory / "my model.tdsl"
        source.write_text("def f(x: f32[N]):\n    return y\n")
        self.assertRaisesRegex(tdsl.CompileError, "my model.tdsl:2:12: error", tdsl.load, source)

    def test_a_library_that_was_rebuilt_is_loaded_anew(self):
        library = self.directory / "model.so"
        for gain in 4, 5:
            options = ["--entry", "scale", f"-DGAIN={gain}", "--manifest", library.with_suffix(".json")]
            subprocess.run([TDSLC, SOURCE, "-o", library, *options], check=True)
            assert_array_equal(tdsl.load(library).scale(floats([1])), [[gain]])


def count_worker_threads():
    return sum(path.read_text() == "tdsl worker\n" for path in Path("/proc/self/task").glob("*/comm"))


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@unittest.mock.patch.dict(os.environ, TDSL_NUM_THREADS="3")
class Unloading(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        directory = tempfile.TemporaryDirectory()
        cls.addClassCleanup(directory.cleanup)
        source, cls.library = Path(directory.name, "model.tdsl"), Path(directory.name, "model.so")
        # The intermediate matrix needs a workspace of the size of `x`.
        source.write_text(
            "def reduce(x: f32[M, N]):\n    y = x.cumsum(0)\n    return (y * y.flip(0, 1)).cumsum(1).sum()\n"
        )
        subprocess.run([TDSLC, source, "-o", cls.library, "--cpu", "native"], check=True)
        cls.x = np.full((4096, 2560), 0, np.float32)

    def test_the_last_reference_releases_threads_and_workspace(self):
        thread_count, resident_bytes = count_worker_threads(), get_resident_bytes()
        reduce = tdsl.load(self.library).reduce
        gc.collect()
        self.assertEqual(reduce(self.x), 0)
        self.assertEqual(count_worker_threads(), thread_count + 2)
        self.assertGreater(get_resident_bytes() - resident_bytes, self.x.nbytes / 2)
        del reduce
        self.assertEqual(count_worker_threads(), thread_count)
        self.assertLess(get_resident_bytes() - resident_bytes, self.x.nbytes / 4)

    def test_more_loads_than_pthread_keys(self):
        for _ in range(os.sysconf("SC_THREAD_KEYS_MAX") + 1):
            self.assertEqual(tdsl.load(self.library).reduce(self.x[:2]), 0)

    def test_unloading_while_calling_threads_exit(self):
        for _ in range(100):
            loaded = tdsl.load(self.library)
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(loaded.reduce, [self.x[:1024]] * 4))
            del loaded
            self.assertEqual(results, [0] * 4)

    def test_unloading_before_a_calling_thread_exits(self):
        resident_bytes = get_resident_bytes()
        with ThreadPoolExecutor(1) as pool:
            functions = [tdsl.load(self.library).reduce]
            self.assertEqual(pool.submit(lambda: functions[0](self.x)).result(), 0)
            functions.clear()
            self.assertLess(get_resident_bytes() - resident_bytes, self.x.nbytes / 4)
