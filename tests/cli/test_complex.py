import json

import numpy as np
from harness import BUILD, Test, pack, unpack

SOURCE = """
    def rotate(z: c64[N], w: c128[()]):
        return z * w
"""
STATE = """
    layer = torch.nn.Linear(1, 2, bias=False, dtype=torch.complex64)

    def step(z: c64[1]):
        layer(z).abs().square().sum().backward()
        layer.weight.data *= 1j
        return layer.weight.grad
"""
MAIN = """
    #include "z.h"

    int main(void) {
        tdsl_complex64 z[] = {{1, 2}, {3, -4}}, result[2];
        if (z_rotate(NULL, 2, z, &(tdsl_complex128){0, 1}, result) != TDSL_OK)
            return 2;
        return !(result[0].real == -2 && result[0].imag == 1 && result[1].real == 4 && result[1].imag == 3);
    }
"""


class Complex(Test):
    def setUp(self):
        super().setUp()
        self.write("z.tdsl", SOURCE)

    def test_literals_and_printing(self):
        self.assertEqual(self.tdslc("run", "z.tdsl", "z=[1+2j,-0.5j,3]", "w=2"), "tensor([2.+4.j, 0.-1.j, 6.+0.j])\n")
        self.write("s.tdsl", "print(torch.tensor([10.5, 1 - 2j], dtype=torch.complex128), 1.5 - 2j)\n")
        expected = "tensor([10.5000+0.j,  1.0000-2.j], dtype=torch.complex128) (1.5-2j)\n"
        self.assertEqual(self.tdslc("run", "s.tdsl"), expected)
        self.assert_rejected("x must be f32[N], but is c128[1]", "run", "m.tdsl", "x=[1j]", "w=[1,2,3]")

    def test_npy_in_both_byte_orders(self):
        z = np.array([1 + 2j, 3 - 4j], ">c8")
        np.save(self.directory / "z.npy", z)
        np.save(self.directory / "w.npy", np.complex128(1j))
        self.tdslc("run", "z.tdsl", "z=z.npy", "w=w.npy", "-o", "result.npy")
        np.testing.assert_array_equal(np.load(self.directory / "result.npy"), z.astype("<c8") * 1j, strict=True)

    def test_bound_parameter(self):
        self.write("z.safetensors", pack(z=np.complex64([1j, 2])))
        self.assertEqual(self.tdslc("run", "z.tdsl", "--bind", "z.safetensors", "w=1-1j"), "tensor([1.+1.j, 2.-2.j])\n")

    def test_state_is_loaded_and_saved(self):
        self.write("s.tdsl", STATE)
        weight = np.complex64([[1 + 2j], [3]])
        self.write("in.safetensors", pack(**{"layer.weight": weight}))
        self.tdslc("run", "s.tdsl", "layer=in.safetensors", "z=[1j]", "-o", "out.safetensors")
        saved = unpack(self.read("out.safetensors"))
        np.testing.assert_array_equal(saved["layer.weight"], weight * 1j, strict=True)
        np.testing.assert_allclose(saved["layer.weight.grad"], 2 * weight, rtol=1e-6)

    def test_manifest_and_c_interface(self):
        self.tdslc("z.tdsl", "-o", "z.o", "--header", "z.h", "--manifest", "z.json")
        (function,) = json.loads(self.read("z.json"))["functions"]
        self.assertEqual(function["results"], [{"name": "result", "dtype": "c64", "shape": ["N"]}])
        self.write("main.c", MAIN)
        self.cc("main.c", "z.o", f"{BUILD}/libtdsl.a", "-lm", "-pthread", "-o", "main")
        self.execute("./main")
