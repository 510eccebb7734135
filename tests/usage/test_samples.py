"""Each sample builds and runs from a copy, against an install that has been moved."""

import json
import re
import shutil

import numpy
from installed import ROOT, InstalledTestCase
from test_gpt2 import packed


class Samples(InstalledTestCase):
    def copy(self, name):
        built = shutil.ignore_patterns("build", "target", "*.[odh]", "digits", "atoms", "resnet", "*.safetensors")
        shutil.copytree(ROOT / "samples" / name, self.directory, dirs_exist_ok=True, ignore=built)

    def test_lesson(self):
        self.copy("lesson")
        self.assertEqual(self.shell("tdslc run lesson.tdsl"), (self.directory / "expected.txt").read_text())

    def test_digits(self):
        self.copy("digits")
        accuracy = re.search(r"accuracy ([\d.]+)% on 359 held-out", self.shell("make run"))
        self.assertGreaterEqual(float(accuracy[1]), 95)

    def test_resnet(self):
        """With every other weight zero, the logits are the last layer's bias."""
        self.copy("resnet")
        self.shell("make TDSLFLAGS='--cpu native --manifest resnet.json'")
        state = json.loads((self.directory / "resnet.json").read_text())["state"]["tensors"]
        shapes = {tensor["names"][0]: tensor["shape"] for tensor in state if tensor["dtype"] == "f32"}
        weights = {name.removeprefix("net."): numpy.zeros(shape) for name, shape in shapes.items()}
        weights["fc.bias"][[7, 3]] = numpy.log([2001, 1001])
        (self.directory / "weights").write_bytes(packed(weights))
        (self.directory / "image.ppm").write_bytes(b"P6\n# a comment\n40 30\n255\n" + bytes(3 * 40 * 30))
        lines = self.shell("./resnet weights image.ppm").splitlines()
        self.assertEqual(lines[:2], ["class   7: 50.0%", "class   3: 25.0%"])
        self.assertIn("not a binary PPM", self.attempt("./resnet weights weights").stdout)

    def test_physics(self):
        self.copy("physics")
        output = self.shell("make run")
        self.assertGreater(float(re.search(r"step 2000: kinetic +([\d.]+)", output)[1]), 10)
        self.assertLess(float(re.search(r"drifted by ([\d.]+)%", output)[1]), 0.1)

    def test_audio(self):
        """A loud tone opens the filter and a quiet one doesn't, whatever the block size."""
        self.copy("audio")
        tone = numpy.sin(2 * numpy.pi * 2000 / 48000 * numpy.arange(24000))
        numpy.concatenate([0.01 * tone, 0.8 * tone]).astype("f4").tofile(self.directory / "in.f32")
        self.shell("make run && ./wah 37 < in.f32 > blocks.f32")
        output, blocks = (numpy.fromfile(self.directory / name, "f4") for name in ("out.f32", "blocks.f32"))
        numpy.testing.assert_array_equal(output, blocks)
        self.assertLess(abs(output[12000:24000]).max() / 0.01, 0.1)
        self.assertGreater(abs(output[36000:]).max() / 0.8, 0.3)

    def test_trajectory(self):
        self.copy("trajectory")
        self.assertLess(float(re.search(r"ends ([\d.]+) radians from upright", self.shell("make run"))[1]), 0.05)

    def test_cmake(self):
        self.copy("cmake")
        self.shell("cmake -B build && cmake --build build")
        centres = re.findall(r"centre at \((.*)\)", self.shell("build/clusters"))
        self.assertEqual(centres, ["1.0, 1.0", "8.0, 2.0", "4.0, 9.0"])

    def test_rust(self):
        self.copy("rust")
        found, refused = self.shell("cargo run --quiet --offline").splitlines()
        self.assertEqual(found, "Ok(([1.0, 2.0, 5.0], [3, 4, 1]))")
        self.assertRegex(refused, r'^Err\("search.tdsl:6:')
