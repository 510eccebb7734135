"""Make and Ninja read the paths in a dependency file, whatever characters they contain."""

import os
import shutil
import string
import time

from harness import TDSLC, Test

DIRECTORIES = [f"a{character}b" for character in string.punctuation.replace("/", "") + " \té"] + [
    "~",
    "a[xy]b",
    "a%=b",
    "a (1)",
    *(f"a\\{character}b" for character in " ;|#:%*"),
]
DECOY = "axb"  # matches the directories that look like wildcard patterns
# Ninja's depfile syntax can't express these, so a path with one of them is always out of date.
NINJA_SEPARATORS = set("\"&'*;<>?^`|\t\\~")


class Depfile(Test):
    def set_age(self, path, seconds):
        os.utime(self.directory / path, (time.time() - seconds,) * 2)

    def write_sources(self, directory):
        paths = [f"{directory}/m.tdsl", f"{directory}/layers.tdsl"]
        self.write(paths[0], "from layers import twice\ndef f(x: f32[3]):\n    return twice(x)\n")
        self.write(paths[1], "def twice(x):\n    return 2 * x\n")
        return paths

    def test_make(self):
        for path in self.write_sources(DECOY):
            self.set_age(path, -1000)
        for directory in DIRECTORIES:
            with self.subTest(directory):
                source, imported = self.write_sources(directory)
                output = f"{directory}/m.h"
                self.tdslc(source, "--header", output, "-MF", "m.d")
                # The first target is the default goal, unless it contains '%'.
                goal = f".DEFAULT_GOAL = {output}\n" if "%" in output else ""
                self.write("Makefile", f"%.h:\n\ttrue\ninclude m.d\n{goal}")
                for path in source, imported:
                    self.execute("make", "--question")
                    self.set_age(path, -1000)
                    self.execute("make", "--question", status=1)
                    self.set_age(path, 1000)
                (self.directory / imported).unlink()
                self.assertEqual(self.execute("make", "--no-print-directory").stdout, "true\n")
                shutil.rmtree(self.directory / directory)

    def test_ninja(self):
        command = f'"{TDSLC}" "$$SOURCE" --header m.h -MF m.d'
        self.write(
            "build.ninja", f"rule tdslc\n  command = {command}\n  depfile = m.d\n  deps = gcc\nbuild m.h: tdslc\n"
        )
        for directory in DIRECTORIES:
            with self.subTest(directory):
                source, imported = self.write_sources(directory)
                (self.directory / "m.h").unlink(missing_ok=True)
                self.execute("ninja", environment={"SOURCE": source})
                if NINJA_SEPARATORS.isdisjoint(directory):
                    self.assertIn("no work to do", self.execute("ninja", "-n").stdout)
                self.set_age(imported, -1000)
                self.assertNotIn("no work to do", self.execute("ninja", "-n").stdout)

    def test_unrepresentable_paths_are_errors(self):
        for name, message in ("m\n.h", "line break"), ("m(h)", "ends with ')'"), ("m\\", "ends with '\\'"):
            self.assert_rejected(message, "m.tdsl", "--header", name, "-MF", "m.d")
