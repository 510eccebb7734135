import re

from harness import ROOT, TDSLC, Test


class Options(Test):
    def test_wrong_calls(self):
        for message, *arguments in [
            ("no source file",),
            ("nothing is asked for", "m.tdsl"),
            ("unknown option --fast", "m.tdsl", "--fast"),
            ("unknown option -O", "m.tdsl", "-O2"),
            ("unknown option -MT", "m.tdsl", "-MT"),
            ("-o needs a value", "m.tdsl", "-o"),
            ("-MF needs a value", "m.tdsl", "-o", "m.o", "-MF"),
            ("-o is given twice", "m.tdsl", "-o", "a.o", "-o", "b.o"),
            ("must end in .o", "m.tdsl", "-o", "m.exe"),
            ("must end in .o", "m.tdsl", "-o", "m.tdsl"),
            ("must end in .npy", "run", "m.tdsl", "-o", "m.o"),
            ("takes no -o", "check", "m.tdsl", "-o", "m.o"),
            ("one source file", "m.tdsl", "n.tdsl", "-o", "m.o"),
            ("neither NAME=VALUE", "run", "m.tdsl", "x"),
            ("unknown processor 'z80'", "m.tdsl", "-o", "m.o", "--cpu", "z80"),
            ("unknown target", "m.tdsl", "-o", "m.o", "--target", "x86_64-windows"),
            ("unknown device", "m.tdsl", "-o", "m.o", "--device", "tpu"),
            ("needs --device cuda", "m.tdsl", "-o", "m.ptx"),
            ("the passes are: ", "m.tdsl", "--dump", "everything"),
            ("not a C identifier", "m.tdsl", "-o", "m.o", "--prefix", "a-b"),
            ("the runtime's own", "tdsl.tdsl", "-o", "m.o"),
        ]:
            with self.subTest(arguments):
                self.assert_rejected(message, *arguments, status=2)

    def test_version(self):
        self.assertRegex(self.tdslc("--version"), r"^tdslc \d+\.\d+\.\d+\n$")

    def test_the_manuals_have_every_option(self):
        options = set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", self.tdslc("--help")))
        self.assertIn("--bind", options)
        for manual in ("command-line.md", "tdslc.1"):
            text = (ROOT / "docs" / manual).read_text().replace("\\-", "-")
            self.assertEqual({option for option in options if option not in text}, set(), manual)

    def test_check_prints_signatures(self):
        self.assertEqual(self.tdslc("check", "m.tdsl", "-DN=5"), "def scale(x: f32[5], w: f32[3]) -> f32[5]\n")

    def test_every_pass_dumps(self):
        listed = self.execute(TDSLC, "m.tdsl", "--dump", "?", status=2).stderr
        for name in listed.split("the passes are:")[1].split():
            self.assertNotEqual(self.tdslc("m.tdsl", "--dump", name), "", name)

    def test_explain(self):
        self.assertIn("line 3", self.tdslc("m.tdsl", "--explain", "--explain=m.dot"))
        self.assertIn(b"digraph", self.read("m.dot"))
