// The frontend on whole files: as editors save them, as people mistype them, at its limits, and with options.
#include "frontend/frontend.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

typedef struct Fixture {
    Compiler compiler;
    FrontendOptions options;
    const char *path;
    Text graphs;
} Fixture;

static int set_up(void **state) {
    *state = test_calloc(1, sizeof(Fixture));
    return 0;
}

static int tear_down(void **state) {
    compiler_free(&((Fixture *)*state)->compiler);
    test_free(*state);
    return 0;
}

static void print_module(Compiler *c, void *argument) {
    Fixture *f = argument;
    const Module *module = frontend_load(c, f->path, &f->options);
    FOR_EACH (graph, module->functions) {
        graph_verify(graph);
        graph_print(&f->graphs, graph);
        text_add(&f->graphs, "%s\n", graph->docstring ? graph->docstring : "");
    }
}

// The module's graphs, or the diagnostic.
static const char *load_bytes(Fixture *f, const char *bytes, size_t length) {
    int file = memfd_create("source", 0);
    assert_int_equal(write(file, bytes, length), length);
    f->path = format(&f->compiler, "/proc/self/fd/%d", file);
    f->graphs = (Text){.compiler = &f->compiler};
    Outcome outcome = compiler_protect(&f->compiler, print_module, f);
    close(file);
    assert_int_not_equal(outcome, OUTCOME_BUG);
    return outcome == OUTCOME_OK ? text_string(&f->graphs) : f->compiler.diagnostic;
}

static const char *load(Fixture *f, const char *text) {
    return load_bytes(f, text, strlen(text));
}

static void assert_contains(const char *text, const char *part) {
    if (!strstr(text, part))
        fail_msg("no \"%s\" in:\n%s", part, text);
}

static void ordinary_files_give_the_same_graph(void **state) {
    static const char *const variants[] = {
        "\ufeffdef f(x: f32[N]):\n    \"\"\"One.\n\n    Two.\"\"\"\n    return x + 1\n",
        "def f(x: f32[N]):\r\n    \"\"\"One.\r\n\r\n    Two.\"\"\"\r\n    return x + 1\r\n",
        "def f(x: f32[N]):\r    \"\"\"One.\r\r    Two.\"\"\"\r    return x + 1\r",
        "def f(x: f32[N]):\n\t\"\"\"One.\n\n\tTwo.\"\"\"\n\treturn x + 1\n",
        "def f(x: f32[N]):\n    \"\"\"One.\n\n    Two.\"\"\"\n    return x + 1",
        "def f(x: f32[N]):  # größe “µ”\n    '''One.\n\n    Two.'''\n    return x \\\n  + 1  \n\n   \n  # end",
        "def f(x: f32[N],):\n    \"\"\"One.\n\n    Two.\"\"\"\n    θ = (x +\n1); return θ;\n\f\n",
    };
    const char *clean = load(*state, "def f(x: f32[N]):\n    \"\"\"One.\n\n    Two.\"\"\"\n    return x + 1\n");
    assert_contains(clean, " = add ");
    assert_contains(clean, "\nOne.\n\nTwo.\n");
    for (int i = 0; i < COUNT_OF(variants); i++)
        assert_string_equal(load(*state, variants[i]), clean);
}

static void mistakes_of_syntax_are_named(void **state) {
    static const char *const cases[][2] = {
        {"a = “x”", ":1:5: error: this is a curly quote"},
        {"a =\u00a01", ":1:4: error: this is a non-breaking space"},
        {"a = 2 − 1", "typographic dash"},
        {"a = 1\xe2\x80\x8b", "invisible"},
        {">>> a = 1", ":1:1: error: this is an interpreter's prompt"},
        {"```python\n", "Markdown"},
        {"\n# caf\xe9\n", ":2:6: error: the next byte, 0xe9, is not UTF-8"},
        {"try:\n  pass", "expected"},
        {"yield 1", "'yield' is outside any function"},
        {"def f():\n  a = yield 1", "can only be a statement"},
        {"match a:\n  case 1: pass", "no 'match'"},
        {"a = (1,\n2", ":1:5: error: this '(' is never closed"},
        {"a = (1]", "does not match the '(' on line 1"},
        {"a = 'x", "never closed"},
        {"a = f'{1'", "never closed"},
        {"a = f'{1 +}'", "expected an expression"},
        {"a = f(1 2)", "expected a comma"},
        {"if True\n  pass", "expected ':', but found the end of the line"},
        {"if a = 1:\n  pass", "write '==' to compare"},
        {"if True:\npass", "expected an indented block"},
        {"a = 1\n  b = 2", "unexpected indentation"},
        {"if True:\n    a = 1\n  b = 2", "matches no enclosing block"},
        {"if True:\n\ta = 1\n        b = 2", "mixes tabs and spaces"},
        {"print 1", "expected the end of the line"},
        {"f() = 1", "cannot assign"},
        {"f(a=1, 2)", "cannot follow a keyword"},
        {"def f(a, a): pass", "two parameters named 'a'"},
        {"def f(a=1, b): pass", "'b' needs a default"},
        {"def f(x: float32[3]): pass", "'float32' is not a dtype"},
        {"break", "outside any loop"},
        {"return", "outside any function"},
        {"a = 1 && 2", "write 'and'"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(load(*state, cases[i][0]), cases[i][1]);
    assert_contains(load_bytes(*state,
                               "\xff\xfe"
                               "a\0=\0",
                               6),
                    "UTF-16");
}

static const char *repeated(Fixture *f, const char *before, const char *part, int count, const char *after) {
    Text text = {.compiler = &f->compiler};
    text_add(&text, "%s", before);
    for (int i = 0; i < count; i++)
        text_add(&text, "%s", part);
    text_add(&text, "%s", after);
    return text_string(&text);
}

static void limits_are_refused(void **state) {
    static const char *const cases[][2] = {
        {"for i in range(10**12): pass", "more than 50 million steps"},
        {"def g(n): return n and g(n - 1) + g(n - 1)\ng(100)", "more than 50 million steps"},
        {"while True: pass", "more than 50 million steps"},
        {"def g(n): return g(n)\ng(1)", "more than 400 calls deep"},
        {"a = []\na.append(a)\nprint(a)", "nested more than 3000 deep"},
        {"a = 9223372036854775808", "integers have 64 bits"},
        {"a = 3 << 62", "integers have 64 bits"},
        {"torch.zeros([1] * 17)", "16 dimensions"},
        {"class A:\n  x: list[f32[1], 1000]\ndef f(a: list[A, 1000]): pass", "more than 100000 parameters"},
    };
    Fixture *f = *state;
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(load(f, cases[i][0]), cases[i][1]);
    assert_contains(load(f, repeated(f, "a = ", "(", 201, "")), "nested more than 200 deep");
    assert_contains(load(f, repeated(f, "a = ", "-", 100000, "1")), "nested too deeply");
    assert_contains(load(f, repeated(f, "a = 1", " + 1", 100000, "")), "nested more than 3000 deep");
    assert_contains(load(f, repeated(f, "", "# a comment that fills the file\n", 600000, "")), "can have 16 MB");
    assert_contains(load(f, repeated(f, "def f(): return 0", " + 1", 2000, "")), "splat 2000");
}

static void scripts_form_main(void **state) {
    assert_string_equal(load(*state, "D = 4\nassert D % 2 == 0\nS = math.sqrt(D)\ndef helper(x): return x"), "");
    const char *script = load(*state, "w = torch.ones(2, requires_grad=True)\n"
                                      "def loss(): return w.sum()\n"
                                      "def main(): print(loss())\n"
                                      "if __name__ == '__main__': main()\n");
    assert_contains(script, "graph main(");
    assert_null(strstr(script + 1, "graph "));
}

static void options_that_match_nothing_are_refused(void **state) {
    Fixture *f = *state;
    const char *source = "WIDTH = 2\ndef helper(x): return x\ndef forward(x: f32[N, WIDTH]): return x";
    APPEND(&f->compiler, f->options.definitions, "WIDHT=3");
    assert_contains(load(f, source), "did you mean 'WIDTH'?");
    LAST(f->options.definitions) = "N=-1";
    assert_contains(load(f, source), "a size must be an int that isn't negative");
    LAST(f->options.definitions) = "N=2*3";
    assert_contains(load(f, source), "x: f32[6, 2]");
    APPEND(&f->compiler, f->options.entries, "froward");
    assert_contains(load(f, source), "did you mean 'forward'?");
    LAST(f->options.entries) = "helper";
    assert_contains(load(f, source), "helper() is not exported");
}

static void bound_parameters_become_constants(void **state) {
    static const float weights[] = {1, 2};
    Fixture *f = *state;
    Binding tensor = {.name = "w", .dtype = DTYPE_F32, .rank = 1, .sizes = (int64_t[]){2}, .bytes = weights};
    APPEND(&f->compiler, f->options.checkpoints, (Checkpoint){"w.safetensors", {&tensor, 1, 1}});
    assert_contains(load(f, "def f(x: f32[N], w: f32[N]): return x * w"), "graph f(x: f32[2]):");
    assert_contains(load(f, "class M:\n  w: f32[2]\ndef f(m: M, n: M): return m.w * n.w"), "graph f(n.w: f32[2]):");
    assert_contains(load(f, "def f(w: f32[3]): return w"), "'w' is f32[3], but the tensor bound to it is f32[2]");
    assert_contains(load(f, "def f(w: f64[2]): return w"), "'w' is f64[2]");
    assert_contains(load(f, "def f(w: f32[2]): w[0] = 0"), "--bind has made a constant");
    assert_contains(load(f, "def f(v: f32[2]): return v"), "w.safetensors has no tensor for any parameter");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(ordinary_files_give_the_same_graph),
        TEST(mistakes_of_syntax_are_named),
        TEST(limits_are_refused),
        TEST(scripts_form_main),
        TEST(options_that_match_nothing_are_refused),
        TEST(bound_parameters_become_constants),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
