"""When anything goes wrong, the old outputs stay whole and nothing is left lying about."""

import os
import resource
import signal

import numpy as np
from harness import TDSLC, Test, pack

BUILD_ALL = ["m.tdsl", "-o", "m.so", "--header", "m.h", "-MD"]


class Faults(Test):
    def setUp(self):
        super().setUp()
        for name in ("m.so", "m.s", "m.h", "m.d"):
            self.write(name, "old")
        (self.directory / "temporary").mkdir()
        self.environment = {"TMPDIR": str(self.directory / "temporary")}

    def replace_linker(self, script):
        self.write("tools/cc", f"#!/bin/sh\n{script}\n").chmod(0o755)
        self.environment["PATH"] = str(self.directory / "tools")

    def test_bad_source(self):
        self.write("m.tdsl", "def f(x: f32[N]):\n    return y\n")
        self.assert_rejected("m.tdsl:2:12: error:", *BUILD_ALL)
        self.assert_rejected("absent.tdsl", "absent.tdsl", "-o", "m.so")

    def test_full_disk(self):
        def limit_files():
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

        self.assert_rejected(
            "cannot write m.s: File too large", "m.tdsl", "-o", "m.s", "--header", "m.h", preexec_fn=limit_files
        )
        self.assert_rejected("File too large", *BUILD_ALL, preexec_fn=limit_files, environment=self.environment)

    def test_full_standard_output(self):
        def fill_output():
            os.dup2(os.open("/dev/full", os.O_WRONLY), 1)

        self.assert_rejected("No space left", "check", "m.tdsl", preexec_fn=fill_output)
        self.assert_rejected("No space left", "m.tdsl", "-o", "m.s", "--header", "-", preexec_fn=fill_output)

    def test_failed_link(self):
        self.replace_linker("echo no room >&2; exit 1")
        self.assert_rejected("no room\ntdslc: error: cc failed", *BUILD_ALL, environment=self.environment)
        self.assert_rejected("cannot run cc", *BUILD_ALL, environment=self.environment | {"PATH": "/nowhere"})

    def test_stopped_compiler(self):
        self.replace_linker("kill -TERM $PPID")
        self.assert_rejected("", *BUILD_ALL, status=-signal.SIGTERM, environment=self.environment)

    def test_killed_compiler(self):
        self.replace_linker("kill -KILL $PPID")
        self.execute(TDSLC, *BUILD_ALL, status=-signal.SIGKILL, environment=self.environment)
        self.assertEqual({self.read(name) for name in ("m.so", "m.h", "m.d")}, {b"old"})

    def test_unwritable_output(self):
        self.assert_rejected("cannot write absent/m.json", *BUILD_ALL, "--manifest", "absent/m.json")
        self.assert_rejected("Is a directory", *BUILD_ALL, "--manifest", "temporary")
        self.assert_rejected("two outputs", *BUILD_ALL, "--manifest", "temporary/../m.h")

    def test_output_is_an_input(self):
        (self.directory / "link.o").symlink_to("m.tdsl")
        self.write("w.safetensors", pack(w=np.ones(3, "f4")))
        np.save(self.directory / "x.npy", np.ones(2))
        for arguments in [
            ["m.tdsl", "--header", "./m.tdsl"],
            ["m.tdsl", "-o", "link.o"],
            ["m.tdsl", "--bind", "w.safetensors", "--manifest", "w.safetensors"],
            ["run", "m.tdsl", "x=x.npy", "w.safetensors", "-o", "x.npy"],
            ["run", "m.tdsl", "x=x.npy", "w.safetensors", "-o", "w.safetensors"],
        ]:
            self.assert_rejected("would overwrite the input", *arguments)

    def test_links_and_pipes_stay_what_they_are(self):
        (self.directory / "link.h").symlink_to("m.h")
        self.assertIn("m_scale", self.tdslc("m.tdsl", "--header", "link.h", "--manifest", "/dev/stdout"))
        self.assertTrue((self.directory / "link.h").is_symlink())
        self.assertIn(b"m_scale", self.read("m.h"))
