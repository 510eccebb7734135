"""Programs for Windows, built from an install with MinGW and run under Wine. `make test-windows` runs this."""

import json
import math
import shutil
from pathlib import Path

from installed import ROOT, InstalledTestCase

TRIPLE = "x86_64-w64-mingw32"
TDSLC = f"tdslc --target {TRIPLE}"
RUNTIME = f"$(pkg-config --variable=runtimes tdsl)/{TRIPLE}"
CC = f"{TRIPLE}-gcc -Wall -Wextra -Werror -I {RUNTIME}"
WINE = f"'{ROOT}/scripts/run-wine'"
SOURCES = Path(__file__).parent / "windows"

LINUX_MAIN = r"""
#include "model.h"

int main(void) {
    static float samples[256 * 64], loss;
    for (int i = 0; i < 256 * 64; i++)
        samples[i] = (float)(i % 13) / 8;
    model_state *state;
    tdsl_set_random_state(NULL, (tdsl_random_state){1, 0});
    model_state_create(NULL, &state);
    for (int step = 0; step < 5; step++)
        model_train_step(NULL, state, 256, samples, &loss);
    printf("%.9g\n", loss);
    return model_state_save(NULL, state, "linux.safetensors");
}
"""

SCALE = "def scale(x: f32[N]):\n    return x * 2\n"

SCALE_MAIN = r"""
#include "m.h"

int main(void) {
    static float x[1 << 20] = {21}, y[1 << 20];
    return m_scale(NULL, 1 << 20, x, y) || printf("%g\n", y[0]) < 0;
}
"""

LOADER_MAIN = r"""
#include "m.h"
#include <windows.h>

int main(void) {
    static float x[1 << 20] = {21}, y[1 << 20];
    for (int i = 0; i < 2; i++) {
        HMODULE library = LoadLibraryA("m.dll");
        __typeof__(m_scale) *scale = (void *)GetProcAddress(library, "m_scale");
        if (!scale || scale(NULL, 1 << 20, x, y) || !FreeLibrary(library))
            return 1;
        Sleep(10);
    }
    printf("%g\n", y[0]);
}
"""

TRIGONOMETRY_MAIN = r"""
#include "m.h"

int main(void) {
    static const double x[] = {%s};
    enum { COUNT = sizeof x / sizeof *x };
    static double sines[COUNT], cosines[COUNT];
    int status = m_rotate(NULL, COUNT, x, sines, cosines);
    for (int i = 0; i < COUNT; i++)
        printf("%%.17g %%.17g ", sines[i], cosines[i]);
    return status;
}
"""

CMAKE = """
cmake_minimum_required(VERSION 3.21)
project(scale LANGUAGES C)
find_package(tdsl REQUIRED)
tdsl_add_library(scale m.tdsl)
add_executable(main main.c)
target_link_libraries(main PRIVATE scale)
"""


class Runtime(InstalledTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        builder = cls()
        builder.directory = cls.directory = Path(shutil.copytree(SOURCES, cls.top / "host"))
        builder.shell(f"{TDSLC} model.tdsl -o model.a --header model.h")
        builder.shell(f"{CC} host.c model.a -lsynchronization -o host.exe")
        builder.write("linux.c", LINUX_MAIN)
        builder.shell("tdslc model.tdsl -o linux.o && cc linux.c linux.o $(pkg-config --cflags --libs tdsl) -o linux")

    def setUp(self):
        """The tests share the directory in which the programs were built."""

    def test_any_thread_count_gives_the_bits_of_linux(self):
        for variant in "TDSL_CPU=baseline", "TDSL_CPU=":
            with self.subTest(variant):
                self.assertEqual(self.shell(f"{variant} {WINE} host.exe threads"), 3 * self.shell(f"{variant} ./linux"))

    def test_a_backtrace_passes_through_compiled_code(self):
        self.shell(f"{WINE} host.exe unwinding")

    def test_checkpoints_and_npy_files(self):
        self.shell("./linux && mkdir shards && mv linux.safetensors shards")
        self.write("shards/model.index.json", json.dumps({"weight_map": {"net.0.weight": "linux.safetensors"}}))
        self.shell(f"{WINE} host.exe files")
        self.assertTrue((self.directory / "modèle-模型.safetensors").exists())
        self.assertEqual(list(self.directory.rglob(".tdsl-*")), [])

    def test_arguments_half_precision_and_printing_in_another_locale(self):
        tensors = " ".join(f"tensor([1.7500, 3.2500], dtype=torch.{dtype})" for dtype in ("float16", "bfloat16"))
        for variant in "TDSL_CPU=baseline", "TDSL_CPU=":
            self.assertEqual(self.shell(f"{variant} {WINE} host.exe printing"), f"{tensors} 5.00 {1 << 40} 0.25\n")


class Outputs(InstalledTestCase):
    def setUp(self):
        super().setUp()
        self.write("m.tdsl", SCALE)
        self.write("main.c", SCALE_MAIN)
        self.environment = self.environment | {"TDSL_NUM_THREADS": "3"}

    def test_dll(self):
        self.write("loader.c", LOADER_MAIN)
        self.shell(f"{TDSLC} m.tdsl -o m.dll && mv m.dll first.dll && {TDSLC} m.tdsl -o m.dll --header m.h")
        self.shell("cmp m.dll first.dll")
        for inputs in "main.c m.dll", "loader.c":
            self.assertEqual(self.shell(f"{CC} {inputs} -o main.exe && {WINE} main.exe"), "42\n")

    def test_sine_and_cosine_of_large_arguments(self):
        arguments = [(-1) ** exponent * math.ldexp(1.7, exponent) for exponent in range(20, 1024)]
        arguments.append(math.ldexp(6381956970095103, 797))  # the f64 that is nearest to a multiple of pi / 2
        self.write("m.tdsl", "def rotate(x: f64[N]):\n    return x.sin(), x.cos()\n")
        self.write("main.c", TRIGONOMETRY_MAIN % ", ".join(map(repr, arguments)))
        self.shell(f"{TDSLC} m.tdsl -o m.a --header m.h && {CC} main.c m.a -lsynchronization -o main.exe")
        expected_values = [function(x) for x in arguments for function in (math.sin, math.cos)]
        expected_values[-1] = -4.687165924254628e-19  # from 2000-bit arithmetic; glibc's is off by 8 ulp
        for text, expected in zip(self.shell(f"{WINE} main.exe").split(), expected_values, strict=True):
            self.assertAlmostEqual(float(text), expected, delta=math.ulp(expected))

    def test_cmake_finds_the_runtime(self):
        self.write("CMakeLists.txt", CMAKE)
        self.shell(f"cmake -B build -G Ninja --toolchain '{ROOT}/cmake/toolchains/{TRIPLE}.cmake' && ninja -C build")
        self.assertEqual(self.shell(f"{WINE} build/main.exe"), "42\n")

    def test_a_frame_of_several_pages_is_probed(self):
        count = 300
        names = [f"x{index}" for index in range(count)]
        parameters = ", ".join(f"{name}: f32[1]" for name in names)
        self.write("m.tdsl", f"def scale({parameters}):\n    return {' + '.join(names)}\n")
        self.write("main.c", SCALE_MAIN.replace("1 << 20, x, y", "x, " * count + "y"))
        self.shell(f"{TDSLC} m.tdsl -o m.o --header m.h --cpu baseline")
        self.assertIn("___chkstk_ms", self.shell(f"{TRIPLE}-nm --undefined-only m.o"))
        self.shell(f"{CC} main.c m.o {RUNTIME}/libtdsl.a -lsynchronization -o main.exe")
        self.assertEqual(self.shell(f"{WINE} main.exe"), f"{21 * count}\n")
