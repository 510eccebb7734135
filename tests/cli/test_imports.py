"""Importing ordinary Python files and packages."""

from harness import Test


class ImportTest(Test):
    def test_package_with_relative_imports(self):
        self.write("models/__init__.py", "from .net import scale\nfrom . import constants\n__all__ = ['scale']")
        self.write("models/constants.py", "FACTOR = 3")
        self.write("models/net.py", "from .blocks.scaling import scale")
        self.write("models/blocks/scaling.py", "from ..constants import FACTOR\nscale = lambda x: FACTOR * x")
        self.write("m.tdsl", "import models.constants\nfrom models import *\nprint(scale(2), models.constants.FACTOR)")
        self.assertEqual(self.tdslc("run", "m.tdsl"), "6 3\n")

    def test_signature_file_imports_the_python_file_of_its_name(self):
        self.write("m.py", "VALUE = 4\nif __name__ == '__main__':\n    open('missing')")
        self.write("m.tdsl", "from m import VALUE\nprint(VALUE)")
        self.assertEqual(self.tdslc("run", "m.tdsl"), "4\n")

    def test_class_with_a_missing_base_is_an_error_only_when_used(self):
        self.write("data.py", "from loaders import Dataset\nclass Images(Dataset):\n    pass\nSIZE = 8")
        self.write("m.tdsl", "from data import SIZE, Images\nprint(SIZE)")
        self.assertEqual(self.tdslc("run", "m.tdsl"), "8\n")
        self.write("m.tdsl", "from data import Images\nImages()")
        self.assert_rejected("cannot import loaders", "check", "m.tdsl")

    def test_error_points_into_the_imported_file(self):
        self.write("model.py", "def add(a, b):\n    return a + b")
        self.write("m.tdsl", "from model import add\ndef f(a: f32[2], b: f32[3]):\n    return add(a, b)")
        self.assert_rejected("model.py:2:12: error: cannot broadcast", "check", "m.tdsl")
        self.assert_rejected("m.tdsl:3:12: note: called from here", "check", "m.tdsl")
