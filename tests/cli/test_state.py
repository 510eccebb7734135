"""A file's state: from C, in the header and the manifest, and in `tdslc run`."""

import json
import signal
import struct
import subprocess
import time
import unittest

import numpy as np
from harness import BUILD, HAS_CUDA_TOOLKIT, Test, pack, unpack

COUNTER = """
    total = torch.ones(3)

    def add(x: f32[N, 3]):
        total.add_(x.sum(0))

    def scale(state: f32[3], factor: float):
        return total * state * factor, state[state > 1]

    def negate(x: f32[3]):
        return -x
"""

NETWORK = """
    from torch import nn

    net = nn.Sequential(nn.Linear(2, WIDTH), nn.Dropout(0.5), nn.Linear(WIDTH, 2))
    optimizer = torch.optim.Adam(net.parameters())
    step = torch.tensor(0)

    def train_step(x: f32[B, 2]):
        net.train()
        optimizer.zero_grad()
        loss = F.mse_loss(net(x), x)
        loss.backward()
        optimizer.step()
        step.add_(1)
        return loss

    def predict(x: f32[2]):
        net.eval()
        return net(x)
"""

TRAIN = r"""
// Trains until the state's own step count reaches STEP_COUNT, and saves after each step. It resumes from PATH if that
// exists. With STOP_STEP, it kills itself after computing that step and before saving it.
//
//     train_state PATH STEP_COUNT [STOP_STEP]
#include "m.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static void check_status(tdsl_status status) {
    if (status != TDSL_OK) {
        fprintf(stderr, "%s\n", tdsl_message(NULL));
        exit(1);
    }
}

int main(int argc, char **argv) {
    m_state *state;
    bool resumes = access(argv[1], F_OK) == 0;
    check_status(tdsl_set_random_state(NULL, (tdsl_random_state){resumes ? getpid() : 0, 0}));
    check_status(m_state_create(NULL, &state));
    if (resumes)
        check_status(m_state_load(NULL, state, argv[1]));
    const int64_t *step = tdsl_state_get_tensor(state, "step")->data;
    while (*step < atoi(argv[2])) {
        float x[] = {1, 2, (float)*step, -1}, loss;
        check_status(m_train_step(NULL, state, 2, x, &loss));
        if (argc > 3 && *step == atoi(argv[3]))
            raise(SIGKILL);
        check_status(m_state_save(NULL, state, argv[1]));
    }
    m_state_destroy(state);
}
"""

# The tensors are on DEVICE, so that one program serves the CPU and CUDA.
ENTRIES = r"""
#include <dlpack/dlpack.h>

#include "m.h"
#include "other.h"

#include <assert.h>
#include <string.h>

tdsl_status m_add_packed(tdsl_context *context, m_state *state, const int64_t *words);
tdsl_status m_scale_packed(tdsl_context *context, const m_state *state, const int64_t *words);

static tdsl_tensor *create_tensor(tdsl_dtype dtype, int rank, const int64_t *shape, void *elements) {
    tdsl_tensor *source, *tensor;
    assert(!tdsl_tensor_borrow(NULL, dtype, rank, shape, TDSL_CPU, elements, &source));
    assert(!tdsl_tensor_empty(NULL, dtype, rank, shape, DEVICE, &tensor) && !tdsl_tensor_copy(NULL, tensor, source));
    return tensor;
}

static void print_tensor(const tdsl_tensor *tensor) {
    tdsl_tensor *copy;
    assert(!tdsl_tensor_empty(NULL, tensor->dtype, tensor->rank, tensor->shape, TDSL_CPU, &copy));
    assert(!tdsl_tensor_copy(NULL, copy, tensor) && !tdsl_tensor_print(NULL, copy, stdout));
}

int main(void) {
    tdsl_tensor *x = create_tensor(TDSL_F32, 2, (int64_t[]){1, 3}, (float[]){1, 2, 3}), *memory;
    m_state *first, *second;
    int64_t bytes = m_state_bytes();
    assert(!tdsl_tensor_empty(NULL, TDSL_U8, 1, &bytes, DEVICE, &memory));
    assert(!m_state_create(NULL, &first) && !m_state_create_in(NULL, memory->data, bytes, &second));
    assert(!m_add(NULL, first, 1, x->data));
    assert(!m_add_checked(NULL, first, &tdsl_tensor_to_dlpack(x)->dl_tensor));
    assert(!m_add_packed(NULL, first, (int64_t[]){1, (intptr_t)x->data}));
    tdsl_tensor *total = tdsl_state_get_tensor(second, "total");
    print_tensor(total);
    assert(!m_state_save(NULL, first, "saved.safetensors") && !m_state_load(NULL, second, "saved.safetensors"));
    print_tensor(total);

    tdsl_tensor *scaled = create_tensor(TDSL_F32, 1, (int64_t[]){3}, (float[3]){0});
    tdsl_tensor *selected = create_tensor(TDSL_F32, 1, (int64_t[]){3}, (float[3]){0});
    int64_t count, words[] = {(intptr_t)x->data, 0, (intptr_t)scaled->data, (intptr_t)selected->data, (intptr_t)&count};
    memcpy(&words[1], &(double){2}, sizeof(double));
    assert(!m_scale_packed(NULL, second, words) && count == 2);
    print_tensor(scaled);
    assert(!m_state_load(NULL, second, "half.safetensors"));
    print_tensor(total);

    other_state *other;
    assert(!other_state_create(NULL, &other) && m_add(NULL, other, 1, x->data) == TDSL_ERROR_ARGUMENT);
    assert(m_add(NULL, NULL, 1, x->data) == TDSL_ERROR_BUFFER);
    assert(m_add(NULL, second, 1, total->data) == TDSL_ERROR_BUFFER);
    puts(tdsl_message(NULL));
    m_state_destroy(first);
    m_state_destroy(second);
}
"""
ENTRIES_OUTPUT = """tensor([1., 1., 1.])
tensor([ 4.,  7., 10.])
tensor([ 8., 28., 60.])
tensor([0., 1., 2.])
m.tdsl:3:5: 'total' is written, but overlaps 'x'
"""
CUDA_OPTIONS = ("--device", "cuda", "--gpu-arch", "compute_80")
SIMULATOR = {"LD_LIBRARY_PATH": str(BUILD / "simulator")}


def read_step(contents):
    (length,) = struct.unpack_from("<Q", contents)
    offset, _ = json.loads(contents[8 : 8 + length])["step"]["data_offsets"]
    return struct.unpack_from("<q", contents, 8 + length + offset)[0]


class State(Test):
    def setUp(self):
        super().setUp()
        self.write("m.tdsl", COUNTER)

    def link_program(self, source, *arguments):
        self.write("main.c", source)
        self.cc("main.c", *arguments, BUILD / "libtdsl.a", "-lm", "-ldl", "-pthread", "-o", "main")

    def build_trainer(self, width):
        self.write("m.tdsl", NETWORK.replace("WIDTH", str(width)))
        self.tdslc("m.tdsl", "-o", "m.o", "--header", "m.h", "--cpu", "native")
        self.link_program(TRAIN, "m.o")

    def check_entries(self, device, options, environment=None):
        self.write("other.tdsl", COUNTER.replace("total", "sum_"))
        self.write("half.safetensors", pack(total=np.arange(3, dtype="f2")))
        for name in ("m", "other"):
            self.tdslc(f"{name}.tdsl", "-o", f"{name}.o", "--header", f"{name}.h", *options)
        self.link_program(ENTRIES, f"-DDEVICE={device}", "m.o", "other.o")
        environment = {"ASAN_OPTIONS": "detect_leaks=0"} | (environment or {})
        self.assertEqual(self.execute("./main", environment=environment).stdout, ENTRIES_OUTPUT)

    def test_each_entry_takes_the_state(self):
        self.check_entries("TDSL_CPU", [])

    @unittest.skipUnless(HAS_CUDA_TOOLKIT, "there is no CUDA Toolkit")
    def test_a_state_on_the_simulated_gpu(self):
        self.check_entries("TDSL_CUDA", CUDA_OPTIONS, SIMULATOR)
        arguments = ["--entry", "add", "x=[[1,2,3]]", "half.safetensors", *CUDA_OPTIONS]
        output = self.tdslc("run", "m.tdsl", *arguments, environment=SIMULATOR)
        self.assertEqual(output, "total =\ntensor([1., 3., 5.])\n")

    def test_resumed_training_gives_the_same_bits(self):
        self.build_trainer(16)
        self.execute("./main", "unbroken", "9")
        for stop_step in ("3", "7"):
            self.execute("./main", "resumed", "9", stop_step, status=-signal.SIGKILL)
            self.assertEqual(read_step(self.read("resumed")), int(stop_step) - 1)
        self.execute("./main", "resumed", "9")
        self.assertEqual(self.read("resumed"), self.read("unbroken"))
        self.assertNotRegex(self.execute("nm", "main").stdout, "tdsl_cuda|dlopen")

    def test_kills_during_saves(self):
        self.build_trainer(1 << 15)
        self.execute("./main", "resumed", "1")
        for _ in range(5):
            old_files = set(self.directory.glob(".tdsl-*"))
            with subprocess.Popen(["./main", "resumed", "1000000"], cwd=self.directory) as process:
                while process.poll() is None and set(self.directory.glob(".tdsl-*")) <= old_files:
                    time.sleep(0.0002)
                process.kill()
            self.assertEqual(process.returncode, -signal.SIGKILL)
        step_count = str(read_step(self.read("resumed")) + 2)
        for path in ("resumed", "unbroken"):
            self.execute("./main", path, step_count)
        self.assertEqual(self.read("resumed"), self.read("unbroken"))

    def test_a_program_without_state_links_none_of_its_code(self):
        self.tdslc("m.tdsl", "-o", "m.o", "--header", "m.h", "--entry", "negate")
        self.link_program('#include "m.h"\nint main(void) { return m_negate(0, 0, 0); }\n', "m.o")
        self.tdslc("m.tdsl", "-o", "m.so", "--entry", "negate")
        self.assertNotRegex(self.execute("nm", "main", "m.so").stdout, "tdsl_state| m_state|tdsl_json|tdsl_reader")

    def test_header_and_manifest(self):
        self.tdslc("m.tdsl", "--header", "m.h", "--manifest", "m.json")
        header, manifest = self.read("m.h").decode(), json.loads(self.read("m.json"))
        self.assertIn("m_add(tdsl_context *context, m_state *state, int64_t N, const float *x);", header)
        self.assertIn("m_scale(tdsl_context *context, const m_state *state_, const float *state, ", header)
        self.assertIn("m_negate(tdsl_context *context, const float *x, ", header)
        accesses = {function["name"]: function.get("state") for function in manifest["functions"]}
        self.assertEqual(accesses, {"add": "written", "scale": "read", "negate": None, "main": None})
        self.assertEqual([parameter["name"] for parameter in manifest["functions"][0]["parameters"]], ["x"])
        self.assertEqual(
            manifest["state"]["tensors"],
            [{"names": ["total"], "dtype": "f32", "shape": [3], "offset": 0, "module_member": False}],
        )

    def test_functions_keep_their_symbols(self):
        source = COUNTER.replace("def add", "def state_save").replace("def negate", "def state_init")
        self.write("m.tdsl", source.replace("def scale", "def state"))
        self.tdslc("m.tdsl", "-o", "m.o", "--header", "m.h", "--manifest", "m.json", "--cpu", "native")
        state = json.loads(self.read("m.json"))["state"]
        self.assertEqual((state["type"], state["save_symbol"]), ("m_state_", "m_state_save_"))
        self.link_program('#include "m.h"\nint main(void) { return !m_state_save_(0, 0, 0); }\n', "m.o")
        self.cc("-xc++", "-fsyntax-only", "main.c", compiler="c++")
        self.execute("./main")

    def test_names_stay_text(self):
        key = '"*/\\%s\n\u00e9'
        self.write("m.tdsl", f"t = {{{key!r}: torch.ones(1)}}\ndef f(x: f32[1]):\n    t[{key!r}].add_(x)\n")
        self.tdslc("m.tdsl", "--header", "m.h", "--manifest", "m.json")
        self.cc("-xc", "-fsyntax-only", "m.h")
        self.assertEqual(json.loads(self.read("m.json"))["state"]["tensors"][0]["names"], [f"t.{key}"])
        self.tdslc("run", "m.tdsl", "--entry", "f", "x=[1]", "-o", "out.safetensors")
        self.assertIn("tensor([3.])", self.tdslc("run", "m.tdsl", "--entry", "f", "x=[1]", "out.safetensors"))

    def test_run_creates_and_loads_a_state(self):
        add = ["run", "m.tdsl", "--entry", "add"]
        self.assertEqual(self.tdslc(*add, "x=[[1,2,3]]"), "total =\ntensor([2., 3., 4.])\n")
        self.write("both.safetensors", pack(total=np.zeros(3, "f4"), x=np.ones((2, 3), "f4")))
        self.tdslc(*add, "both.safetensors", "-o", "out.safetensors")
        np.testing.assert_array_equal(unpack(self.read("out.safetensors"))["total"], [2, 2, 2])
        self.assertIn("tensor([3., 4., 5.])", self.tdslc(*add, "x=[[1,2,3]]", "total=out.safetensors"))
        self.assert_rejected("the state has no variable 'sum'", *add, "x=[[1,2,3]]", "sum=out.safetensors")
        self.assertIn("whole call", self.tdslc("bench", "m.tdsl", "--entry", "add", "N=4", "out.safetensors"))

    def test_run_takes_published_weights(self):
        self.write("m.tdsl", NETWORK.replace("WIDTH", "2"))
        weights = {f"{layer}.weight": np.eye(2, dtype="f2") for layer in (0, 2)} | {"0.bias": np.ones(2, "f4")}
        predict = ["run", "m.tdsl", "--entry", "predict", "x=[1,2]", "w.safetensors"]
        self.write("w.safetensors", pack(**weights))
        self.assert_rejected("missing: net.2.bias\n", *predict)
        self.tdslc(*predict, "--bind-partial")
        self.write("w.safetensors", pack(**weights, **{"2.bias": np.ones(2, "f4")}))
        self.assertEqual(self.tdslc(*predict), "tensor([3., 4.])\n")
        self.write("w.safetensors", pack({"tdsl.format_version": "2"}, **weights))
        self.assert_rejected("has format version 2", *predict)
        self.assert_rejected("has format version 2", "check", "m.tdsl", "--bind", "w.safetensors")
