"""A directory outside the checkout, in which commands see tdsl as a user who has installed it does."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TDSL_BUILD", ROOT / "build")).resolve()


class InstalledTestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        top = Path(tempfile.mkdtemp(prefix="tdsl-usage-"))
        cls.addClassCleanup(shutil.rmtree, top)
        subprocess.run(["cmake", "--install", BUILD, "--prefix", top / "first"], check=True, stdout=subprocess.DEVNULL)
        cls.top, cls.prefix = top, (top / "first").rename(top / "moved")
        # A project's own make must not take flags or a compiler from the one that runs the tests.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "TDSLC"))}
        cls.environment = inherited | {
            "PATH": f"{cls.prefix}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PKG_CONFIG_PATH": str(next(cls.prefix.rglob("pkgconfig"))),
        }

    def setUp(self):
        self.directory = Path(tempfile.mkdtemp(dir=self.top))

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)

    def attempt(self, command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
        return subprocess.run(command, shell=True, cwd=self.directory, env=self.environment, **options)

    def shell(self, command):
        """The output of a command that has to succeed."""
        done = self.attempt(command)
        self.assertEqual(done.returncode, 0, f"{command}\n{done.stdout}")
        return done.stdout
