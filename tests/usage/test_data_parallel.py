"""samples/data_parallel, on this machine."""

import re
import shutil

import numpy
from installed import ROOT, InstalledTestCase


class DataParallel(InstalledTestCase):
    def setUp(self):
        super().setUp()
        built = shutil.ignore_patterns("train", "*.[odh]", "*.npy")
        shutil.copytree(ROOT / "samples/data_parallel", self.directory, dirs_exist_ok=True, ignore=built)

    def test_open_mpi_4_flags_are_passed_only_to_that_version(self):
        for version, expects_flags in ("4.1.4", True), ("5.0.11", False):
            self.write("mock/mpirun", f"#!/bin/sh\necho 'mpirun (Open MPI) {version}'\n")
            (self.directory / "mock/mpirun").chmod(0o755)
            commands = self.shell('PATH="$PWD/mock:$PATH" make --dry-run run')
            for flag in "--mca plm isolated", "--mca oob_tcp_if_include lo":
                self.assertEqual(flag in commands, expects_flags, commands)

    def test_ranks_end_with_the_weights_of_one_process(self):
        output = self.shell("make check")
        for ranks in (1, 2, 4):
            first, *_, last = map(float, re.findall(rf"{ranks} ranks, step +\d+: loss (\S+)", output))
            self.assertLess(last, first / 5)

        weights = numpy.load(self.directory / "weights.4.npy")
        weights[-1] += 1e-4
        numpy.save(self.directory / "weights.4.npy", weights)
        self.assertIn("differ by more than rounding", self.attempt("make --silent check").stdout)
