"""Runs tdslc in a directory of the test's own."""

import fcntl
import json
import os
import struct
import subprocess
import tempfile
import textwrap
import unittest
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TDSL_BUILD", ROOT / "build")).resolve()
TDSLC = BUILD / "tdslc"
HAS_CUDA_TOOLKIT = (BUILD / "simulator" / "libcuda.so.1").exists()
SAFETENSORS_DTYPES = {
    "C64": "c8",
    "F64": "f8",
    "F32": "f4",
    "F16": "f2",
    "I64": "i8",
    "I32": "i4",
    "I16": "i2",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "?",
}

SCALE = '''
def scale(x: f32[N], w: f32[3]):
    """Scales by the sum of w."""
    return x * w.sum()
'''


def safetensors(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def pack(metadata=None, /, **tensors):
    names = {np.dtype(code): name for name, code in SAFETENSORS_DTYPES.items()}
    header, data = {"__metadata__": {"format": "pt"} | (metadata or {})}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        data += tensor.tobytes()
    return safetensors(header, data)


def unpack(contents):
    (length,) = struct.unpack_from("<Q", contents)
    data = contents[8 + length :]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], SAFETENSORS_DTYPES[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for name, entry in json.loads(contents[8 : 8 + length]).items()
    }


def evaluate_cuda_workspace(launches, **sizes):
    """The bytes of workspace that the `cuda` field of a function's manifest gives for these sizes."""

    def evaluate(size):
        return eval(str(size), dict(sizes))

    plan = next(plan for plan in launches["plans"] if evaluate(plan["condition"]) >= 0)
    for definition in plan["definitions"]:
        sizes[definition["define"]] = evaluate(definition["value"])
    return sum(map(evaluate, plan["workspace"]))


class Test(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)
        self.write("m.tdsl", SCALE)

    def write(self, name, contents):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else textwrap.dedent(contents).lstrip().encode())
        return path

    def read(self, name):
        return (self.directory / name).read_bytes()

    def files(self):
        return {
            path.relative_to(self.directory): path.is_file() and path.read_bytes() for path in self.directory.rglob("*")
        }

    def execute(self, *command, status=0, environment=None, **settings):
        environment = os.environ | (environment or {})
        done = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True, **settings)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def tdslc(self, *arguments, **settings):
        done = self.execute(TDSLC, *arguments, **settings)
        self.assertEqual(done.stderr, "")
        return done.stdout

    def assert_rejected(self, message, *arguments, status=1, **settings):
        """The call must fail with that message, and leave every file as it was."""
        before = self.files()
        self.assertIn(message, self.execute(TDSLC, *arguments, status=status, **settings).stderr)
        self.assertEqual(self.files(), before)

    def cc(self, *arguments, compiler="cc"):
        self.execute(compiler, "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{BUILD}/include", *arguments)

    def build_aarch64_runtime(self):
        """Returns the path of a libtdsl.a for AArch64. The tests share its build directory, under a lock."""
        directory = BUILD / "tests/cli/aarch64"
        directory.mkdir(exist_ok=True)
        with open(directory / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            options = ["-DTDSL_BUILD_COMPILER=OFF", "-DTDSL_BUILD_TESTS=OFF", "-DCMAKE_SYSTEM_NAME=Linux"]
            self.execute("cmake", "-S", ROOT, "-B", directory, *options, "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc")
            self.execute("cmake", "--build", directory)
        return directory / "libtdsl.a"
