from harness import Test

DRAW = "def draw():\n    return torch.rand(8)\n"


class RandomNumbers(Test):
    def count_distinct_outputs(self, source, *options):
        self.write("m.tdsl", source)
        return len({self.tdslc("run", "m.tdsl", *options) for _ in range(2)})

    def test_unseeded_processes_differ(self):
        self.assertEqual(self.count_distinct_outputs(DRAW), 2)
        self.assertEqual(self.count_distinct_outputs("print(torch.rand(8))\n"), 2)

    def test_top_level_seed_repeats(self):
        self.assertEqual(self.count_distinct_outputs("torch.manual_seed(3)\n" + DRAW, "--entry", "draw"), 1)
        self.assertEqual(self.count_distinct_outputs("torch.manual_seed(3)\nprint(torch.rand(8))\n"), 1)

    def test_top_level_seed_does_not_apply_to_earlier_statements(self):
        self.assertEqual(self.count_distinct_outputs("print(torch.rand(8))\ntorch.manual_seed(3)\n"), 2)

    def test_computed_top_level_seed_is_rejected(self):
        self.write("m.tdsl", "x = torch.rand(8)\ntorch.manual_seed(len(x[x > 0.5]))\n" + DRAW)
        self.assert_rejected("neither a constant nor state", "run", "m.tdsl", "--entry", "draw")
