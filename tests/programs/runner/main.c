// Runs test programs. Each file, and then each function, has a process of its own, so a crash fails only itself.
#include "tests/programs/runner/checks.h"

#include <fts.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TIME_LIMIT_SECONDS = 120 };

// Shared by all the processes.
typedef struct Tally {
    int passed, failed;
    char place[256]; // the sizes of the call that is under way
} Tally;

typedef struct Test {
    const char *filter, *cpu;
    Tally *tally;
    const char *path, *label;
    FrontendOptions options;
    Directives directives;
    const SubjectFunction *function;
} Test;

static void report_failure(const Test *test, const char *reason) {
    const char *const prefix = "tdslc: error: ";
    reason += strncmp(reason, prefix, strlen(prefix)) == 0 ? strlen(prefix) : 0;
    printf("FAIL %s%s: %s%s", test->label, test->tally->place, reason, strchr(reason, '\n') ? "" : "\n");
    test->tally->failed++;
}

static void run_isolated(Compiler *c, void (*body)(Compiler *, void *), Test *test) {
    fflush(stdout);
    test->tally->place[0] = '\0';
    pid_t child = fork();
    if (child == 0) {
        alarm(TIME_LIMIT_SECONDS);
        if (compiler_protect(c, body, test) != OUTCOME_OK)
            report_failure(test, c->diagnostic);
        fflush(stdout);
        _exit(0);
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0)
        report_failure(test, "cannot start a process");
    else if (status != 0)
        report_failure(test, WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "the process exits");
}

static void test_function(Compiler *c, void *argument) {
    const Test *test = argument;
    if (test->function->diagnostic)
        fail(c, "%s", test->function->diagnostic);
    check_function(test->function, test->directives, test->tally->place, sizeof test->tally->place);
    test->tally->passed++;
}

static void test_refusal(Compiler *c, void *argument) {
    const Test *test = argument;
    check_refusal(c, test->path, test->cpu, test->options, test->directives.items);
    test->tally->passed++;
}

// A test of one function of the file, with that function's directives.
static Test narrowed(Compiler *c, const Test *file, const char *function) {
    Test test = *file;
    test.label = format(c, "%s.%s", file->label, function);
    test.directives = (Directives){0};
    FOR_EACH (directive, file->directives)
        if (strcmp(directive.function, function) == 0 && directive.kind != DIRECTIVE_DEFINE)
            APPEND(c, test.directives, directive);
    return test;
}

static void test_refusals(Compiler *c, const Test *file, Directives errors) {
    FOR_EACH (error, errors) {
        Test test = narrowed(c, file, error.function);
        test.directives = (Directives){&error, 1, 1};
        if (errors.count > 1)
            APPEND(c, test.options.entries, error.function);
        if (strstr(test.label, test.filter))
            run_isolated(c, test_refusal, &test);
    }
}

// The exported functions that the filter chooses. A directive that belongs to no exported function would check nothing.
static StringList chosen_functions(Compiler *c, const Test *file) {
    const Module *module = frontend_load(c, file->path, &file->options);
    StringList names = {0};
    int unclaimed = file->directives.count - file->options.definitions.count;
    FOR_EACH (graph, module->functions) {
        Test test = narrowed(c, file, graph->name);
        unclaimed -= test.directives.count;
        if (strstr(test.label, test.filter))
            APPEND(c, names, graph->name);
    }
    if (unclaimed)
        fail(c, "%d directives are above a function that is not exported", unclaimed);
    return names;
}

static void test_file(Compiler *c, void *argument) {
    Test *file = argument;
    file->directives = directives_read(c, file->path);
    Directives definitions = directives_of_kind(c, file->directives, DIRECTIVE_DEFINE);
    FOR_EACH (definition, definitions)
        APPEND(c, file->options.definitions, definition.text);
    Directives errors = directives_of_kind(c, file->directives, DIRECTIVE_ERROR);
    if (errors.count) {
        test_refusals(c, file, errors);
        return;
    }
    file->options.entries = chosen_functions(c, file);
    if (!file->options.entries.count)
        return;
    SubjectFunctions functions = subject_load(c, file->path, file->cpu, file->options, NULL);
    alarm(0);
    FOR_EACH (function, functions) {
        Test test = narrowed(c, file, function.reference->name);
        test.function = &function;
        run_isolated(c, test_function, &test);
    }
}

static int by_name(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

static void test_paths(Compiler *c, Test settings, char **paths) {
    FTS *walk = fts_open(paths, FTS_LOGICAL, by_name);
    for (const FTSENT *entry; walk && (entry = fts_read(walk));) {
        Test file = settings;
        file.path = file.label = entry->fts_path;
        const char *extension = strrchr(file.path, '.');
        if (entry->fts_errno) {
            report_failure(&file, strerror(entry->fts_errno));
        } else if (entry->fts_info == FTS_F && extension && strcmp(extension, ".tdsl") == 0 &&
                   (entry->fts_name[0] != '_' || entry->fts_level == FTS_ROOTLEVEL)) {
            file.label = format(c, "%.*s", (int)(extension - file.path), file.path);
            run_isolated(c, test_file, &file);
        }
    }
    if (walk)
        fts_close(walk);
}

int main(int count, char **arguments) {
    static const struct option options[] = {{"cpu", required_argument, NULL, 'c'}, {0}};
    Test settings = {.filter = "", .cpu = "native"};
    int option;
    while ((option = getopt_long(count, arguments, "k:", options, NULL)) == 'k' || option == 'c')
        *(option == 'k' ? &settings.filter : &settings.cpu) = optarg;
    if (option != -1 || optind == count) {
        fputs("usage: run_programs [-k TEXT] [--cpu NAME] FILE_OR_DIRECTORY...\n", stderr);
        return 2;
    }
    Tally *tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (tally == MAP_FAILED) {
        perror("mmap");
        return 1;
    }
    settings.tally = tally;
    Compiler compiler = {.disabled_optimization = getenv("TDSL_DISABLE")};
    test_paths(&compiler, settings, arguments + optind);
    compiler_free(&compiler);
    printf("%d passed, %d failed\n", tally->passed, tally->failed);
    return tally->failed || !tally->passed;
}
