// Diagnostics, the arena and the containers.
#include "support/task_queue.h"
#include "tests/unit/fixture.h"

static Span find_span(Compiler *c, const char *text, const char *marked) {
    uint32_t start = strstr(text, marked) - text;
    return (Span){source_new(c, "a.tdsl", text, strlen(text)), start, start + strlen(marked), NULL};
}

static void fail_from(Compiler *c, void *origin) {
    c->origin = origin;
    fail(c, "no %s", "good");
}

static const char *diagnostic_at(Compiler *c, Origin *origin) {
    assert_int_equal(compiler_protect(c, fail_from, origin), OUTCOME_BAD_INPUT);
    assert_null(c->origin);
    return c->diagnostic;
}

static void marks_line_up(void **state) {
    Origin origin = {.span = find_span(*state, "x = 1\r\n\ty = 'é語' + bad\r\n", "bad")};
    assert_string_equal(diagnostic_at(*state, &origin), "a.tdsl:2:13: error: no good\n"
                                                        "    \ty = 'é語' + bad\n"
                                                        "    \t            ^~~\n");
    origin.span = find_span(*state, "\xEF\xBB\xBFx = (1,\n 2)", "(1,\n 2)");
    assert_string_equal(diagnostic_at(*state, &origin), "a.tdsl:1:5: error: no good\n"
                                                        "    x = (1,\n"
                                                        "        ^~~\n");
}

static void long_lines_are_windowed(void **state) {
    Origin origin = {.span = find_span(*state, format(*state, "%5000s%5000s", "bad", "end"), "bad")};
    const char *expected =
        format(*state, "a.tdsl:1:4998: error: no good\n    ...%83s%97s...\n%90s\n", "bad", "", "^~~");
    assert_string_equal(diagnostic_at(*state, &origin), expected);
}

static void notes_skip_the_library_and_deep_chains(void **state) {
    Span user = find_span(*state, "f(x)", "f"), library = find_span(*state, "secret()", "secret");
    ((Source *)library.source)->is_library = true;
    Origin chain[100];
    for (int i = 0; i < COUNT_OF(chain); i++)
        chain[i] = (Origin){i % 2 ? user : library, i + 1 < COUNT_OF(chain) ? &chain[i + 1] : NULL, NULL};
    assert_string_equal(diagnostic_at(*state, &chain[96]), "a.tdsl:1:1: error: no good\n    f(x)\n    ^\n"
                                                           "a.tdsl:1:1: note: called from here\n    f(x)\n    ^\n");
    assert_non_null(strstr(diagnostic_at(*state, chain), "note: 41 more calls are not shown"));
}

static void allocate_forever(Compiler *c, void *count) {
    for (;;)
        allocate(c, *(size_t *)count, 1 << 20);
}

static void memory_is_limited(void **state) {
    assert_refused(*state, allocate_forever, &(size_t){SIZE_MAX}, OUTCOME_BAD_INPUT, "limit of 4096 MiB");
    assert_refused(*state, allocate_forever, &(size_t){64}, OUTCOME_BAD_INPUT, "limit of 4096 MiB");
}

static void maps_and_lists_grow(void **state) {
    Map map = {0};
    LIST(const char *) names = {0};
    for (int i = 0; i < 1000; i++) {
        APPEND(*state, names, format(*state, "%d", i));
        map_put(*state, &map, LAST(names), strlen(LAST(names)), LAST(names));
    }
    FOR_EACH (name, names)
        assert_ptr_equal(map_get(&map, name, strlen(name)), name);
    assert_null(map_get(&map, "1000", 4));
    assert_null(map_get(&map, "", 0));
}

static void increment_counter(void *counter) {
    ++*(int *)counter;
}

static void queue_runs_each_task_once(void **state) {
    int counters[1000] = {0};
    TaskQueue *queue = task_queue_new(*state);
    for (int round = 1; round <= 2; round++) {
        for (int i = 0; i < COUNT_OF(counters); i++)
            task_queue_add(queue, increment_counter, &counters[i]);
        task_queue_wait(queue);
        for (int i = 0; i < COUNT_OF(counters); i++)
            assert_int_equal(counters[i], round);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        COMPILER_TEST(marks_line_up),       COMPILER_TEST(long_lines_are_windowed),
        COMPILER_TEST(memory_is_limited),   COMPILER_TEST(notes_skip_the_library_and_deep_chains),
        COMPILER_TEST(maps_and_lists_grow), COMPILER_TEST(queue_runs_each_task_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
