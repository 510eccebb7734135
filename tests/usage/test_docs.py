"""The examples in the README and the docs.

A block whose first line is a comment with a file's name is that file. On a page that has any, each `console` block is
run among them, and must print what it shows, where ... stands for anything. Any other Python block that defines a
function with shaped types must compile, unless it shows an error.
"""

import re

from installed import ROOT, InstalledTestCase

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"(?:#|//) (Makefile|[\w-]+\.\w+)\n")
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
EXPORTED = re.compile(r"^def \w+\([^)]*?: \w+\d\[", re.MULTILINE)


class Docs(InstalledTestCase):
    def check_session(self, session):
        for command, shown in COMMAND.findall(session):
            done = self.attempt(command)
            pattern = ".*".join(map(re.escape, shown.split("...")))
            self.assertTrue(re.fullmatch(pattern, done.stdout, re.DOTALL), f"$ {command}\n{done.stdout}")
            self.assertEqual(done.returncode != 0, "error:" in shown, f"$ {command}\n{done.stdout}")

    def check_page(self, page):
        """Returns how many examples it has."""
        has_files, count = False, 0
        for language, text in BLOCK.findall(page.read_text()):
            if name := FILE_NAME.match(text):
                self.write(name[1], text)
                has_files = True
            elif language == "console" and has_files:
                self.check_session(text)
                count += 1
            elif language == "python" and EXPORTED.search(text) and "# error" not in text:
                self.write("example.tdsl", text)
                self.shell("tdslc example.tdsl -o example.o --cpu native")
                count += 1
        return count

    def test_examples(self):
        count = 0
        for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]:
            with self.subTest(page.name):
                self.setUp()
                count += self.check_page(page)
        self.assertGreaterEqual(count, 8)

    def test_links(self):
        for page in [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")]:
            prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
            for target in re.findall(r"\]\(([^):#]+)[)#]", prose):
                self.assertTrue((page.parent / target).exists(), f"{page.name} links to {target}")
