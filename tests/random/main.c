// random_programs: compares compiled code with the reference interpreter on seeded random programs.
#include "tests/programs/runner/subject.h"
#include "tests/random/program.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 8 }; // programs in one module, which share the cost of linking

static const char USAGE[] =
    "usage: random_programs [OPTION]...\n"
    "  --first SEED   the first program (default 1)\n"
    "  --count N      how many (default 100)\n"
    "  --cpu NAME     avx512, avx2, baseline, fallback, cramped or scalar (default: each in turn),\n"
    "                 or simulated-gpu\n"
    "  --no-shrink    show a failing program as it is\n"
    "  --print        print the programs, and run nothing\n";

typedef struct Run {
    uint64_t first, count;
    const char *cpu;
    bool shrinks, only_prints;
    int done, failures;
    Tally tally;
} Run;

static void print_program(Compiler *c, const RandomProgram *program) {
    Text text = {.compiler = c};
    program_write(&text, program);
    printf("%s\n\n", text_string(&text));
}

static void check_alone(Compiler *c, Run *run, RandomProgram program, const char *cpu) {
    static const char *const words[] = {[VERDICT_REFUSED] = "is refused",
                                        [VERDICT_DIFFERS] = "differs from the reference",
                                        [VERDICT_BUG] = "does not compile",
                                        [VERDICT_CRASH] = "crashes"};
    Verdict verdict = programs_check(&program, 1, cpu, true, &run->tally);
    if (verdict == VERDICT_AGREES)
        return;
    run->failures++;
    if (run->shrinks && verdict != VERDICT_REFUSED)
        program = program_shrink(c, program, cpu, verdict);
    printf("# Program %" PRIu64 " %s, with --cpu %s.\n", program.seed, words[verdict], cpu);
    programs_check(&program, 1, cpu, false, &(Tally){0});
    print_program(c, &program);
}

static void run_batch(Compiler *c, void *argument) {
    Run *run = argument;
    StringList cpus = subject_cpus(c);
    const char *cpu = run->cpu ? run->cpu : cpus.items[(run->first + run->done) / BATCH % cpus.count];
    RandomProgram programs[BATCH] = {0};
    int most = strcmp(cpu, "simulated-gpu") == 0 ? 1 : BATCH; // there a large program needs all the time allowed
    int count = MIN(most, (int)run->count - run->done), failures = run->failures;
    for (int i = 0; i < count; i++)
        programs[i] = program_generate(c, run->first + run->done++);
    if (!run->only_prints && programs_check(programs, count, cpu, true, &run->tally) == VERDICT_AGREES)
        return;
    for (int i = 0; i < count; i++)
        if (run->only_prints)
            print_program(c, &programs[i]);
        else
            check_alone(c, run, programs[i], cpu);
    if (!run->only_prints && run->failures == failures) {
        printf("# The %d programs from %" PRIu64 " fail together, though not alone.\n", count, programs[0].seed);
        run->failures++;
    }
}

static bool read_number(const char *text, uint64_t *number) {
    char *end;
    *number = strtoull(text, &end, 10);
    return end > text && !*end && *number <= INT32_MAX;
}

static bool read_options(Run *run, int count, char **words) {
    static const struct option options[] = {
        {"first", required_argument, NULL, 'f'}, {"count", required_argument, NULL, 'c'},
        {"cpu", required_argument, NULL, 'u'},   {"no-shrink", no_argument, NULL, 'n'},
        {"print", no_argument, NULL, 'p'},       {0},
    };
    for (int option; (option = getopt_long(count, words, "", options, NULL)) != -1;)
        if (option == 'u')
            run->cpu = optarg;
        else if (option == 'n')
            run->shrinks = false;
        else if (option == 'p')
            run->only_prints = true;
        else if (option == '?' || !read_number(optarg, option == 'f' ? &run->first : &run->count))
            return false;
    return optind == count;
}

int main(int count, char **words) {
    Run run = {.first = 1, .count = 100, .shrinks = true};
    if (!read_options(&run, count, words)) {
        fputs(USAGE, stderr);
        return 2;
    }
    while (run.done < (int)run.count) {
        Compiler compiler = {0};
        if (compiler_protect(&compiler, run_batch, &run) != OUTCOME_OK) {
            fputs(compiler.diagnostic, stderr);
            return 1;
        }
        compiler_free(&compiler);
    }
    const Tally *tally = &run.tally;
    if (!run.only_prints)
        printf("%d programs, %d failed. %" PRId64 " calls, of which %" PRId64 " rightly fault, and %" PRId64
               " more skipped as borderline. %" PRId64 " elements, of which %" PRId64 " have only a vague bound.\n",
               run.done, run.failures, tally->calls, tally->faults, tally->borderline, tally->elements,
               tally->vague_elements);
    return run.failures > 0;
}
