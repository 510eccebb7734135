// Compiles random programs, calls them, and compares what they do with the reference.
#include "support/file.h"
#include "tests/programs/runner/trial.h"
#include "tests/random/program.h"
#include "tests/random/reference.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SECONDS_ALLOWED = 60, FIRST_VERDICT_STATUS = 40 }; // a sanitizer has statuses of its own

typedef struct Job {
    const RandomProgram *programs;
    int count;
    const char *cpu;
    Tally *tally;
    Verdict verdict; // what a failure would mean at this point
} Job;

// ---- Arguments

typedef enum { DATA_SMOOTH, DATA_TIED } DataKind;

static Scalar random_element(uint64_t *random, DType dtype, DataKind kind) {
    if (dtype == DTYPE_BOOL)
        return (Scalar){.i = random_between(random, 0, 1)};
    if (!dtype_is_float(dtype))
        return scalar_from_int(dtype,
                               kind == DATA_TIED ? random_between(random, -3, 3) : random_between(random, -5000, 5000));
    if (kind == DATA_TIED)
        return scalar_from_float(dtype, (double)random_between(random, -6, 6) / 2);
    return scalar_from_float(dtype, ldexp((double)random_between(random, -(5 << 24), 5 << 24), -25));
}

// The data depend on each parameter's name, and not its place, so that they stay as a program shrinks.
static Trial *make_trial(const SubjectFunction *function, const RandomProgram *program, int call) {
    Trial *trial = trial_new(function, 0);
    DataKind kind = (program->seed + call) % 3 ? DATA_SMOOTH : DATA_TIED;
    for (int i = 0; i < function->signature->first_result; i++) {
        const AbiSlot *word = &trial->words[i];
        uint64_t random = hash_combine(hash_bytes(word->name, strlen(word->name)), program->seed * CALL_COUNT + call);
        if (word->role == ROLE_DIM) {
            trial->frame[i] = program->dims[call][word->name[0] - 'A'];
        } else if (word->role == ROLE_INT) {
            trial->frame[i] = random_between(&random, LEAST_INT, GREATEST_INT);
        } else if (word->role == ROLE_TENSOR) {
            int64_t count = trial_element_count(trial, i);
            trial->inputs[i] = allocate(trial->compiler, count, dtype_bytes(word->dtype));
            for (int64_t at = 0; at < count; at++)
                scalar_store(word->dtype, trial->inputs[i], at, random_element(&random, word->dtype, kind));
        }
    }
    return trial;
}

// ---- Comparing one call

static bool is_vague(const Node *root, Scalar value, double error) {
    return dtype_is_float(root->dtype) ? error > 0.05 * (1 + fabs(value.f)) : error > 0;
}

static void compare_tensor(const Trial *trial, const Reference *reference, int word, const Array *actual,
                           Tally *tally) {
    Compiler *c = trial->compiler;
    const Node *root = trial_node(trial, word);
    const Array *expected = &reference->run.values[root->id];
    compare_shapes(trial, word, actual, expected);
    for (int64_t at = 0; at < expected->count; at++) {
        double error = reference_error(reference, root, at);
        if (!reference_allows(reference, root, at, actual->elements[at]))
            fail(c, "element %" PRId64 " of %s is %s, and should be within %.2g of %s", at, trial->words[word].name,
                 scalar_string(c, root->dtype, actual->elements[at]), error,
                 scalar_string(c, root->dtype, expected->elements[at]));
        tally->vague_elements += is_vague(root, expected->elements[at], error);
    }
    tally->elements += expected->count;
}

static void check_call(const Trial *trial, Tally *tally) {
    Reference reference = reference_run(trial->function->reference, trial_arguments(trial));
    if (reference.is_borderline) {
        tally->borderline++;
        return;
    }
    Observation seen = trial_observe(trial);
    compare_faults(trial, &seen, &reference.run);
    for (int word = 0; word < trial->word_count && !reference.run.error; word++)
        if (trial_node(trial, word))
            compare_tensor(trial, &reference, word, &seen.tensors[word], tally);
    tally->calls++;
    tally->faults += reference.run.error != NULL;
}

// ---- Jobs

static const char *write_module(Compiler *c, const Job *job) {
    Text text = {.compiler = c};
    for (int i = 0; i < job->count; i++)
        program_write(&text, &job->programs[i]);
    int descriptor = memfd_create("programs", 0);
    VERIFY(c, descriptor >= 0 && file_write(descriptor, (Bytes){text.bytes, text.length}) == 0);
    return format(c, "/proc/self/fd/%d", descriptor);
}

// `dims` has the values of A, B, C and D. Other symbols stay as they are.
static Size substitute_dim(const Atom *atom, void *dims) {
    const char *name = atom->symbol.name;
    bool is_dim = atom->kind == ATOM_SYMBOL && name[0] >= 'A' && name[0] < 'A' + DIM_COUNT && !name[1];
    return is_dim ? size_constant(atom->size->pool, ((const int64_t *)dims)[name[0] - 'A']) : NULL;
}

static Interval evaluate_plan_condition(const LaunchPlan *plan, const int64_t *dims) {
    return plan->condition ? size_interval(size_substitute(plan->condition, substitute_dim, (void *)dims))
                           : (Interval){0, 0};
}

static bool may_select_plan(LaunchPlanList plans, int plan_index, int function_index, void *job) {
    for (int call = 0; call < CALL_COUNT; call++) {
        const int64_t *dims = ((const Job *)job)->programs[function_index].dims[call];
        bool may_select = evaluate_plan_condition(plans.items[plan_index], dims).max >= 0;
        for (int i = 0; i < plan_index; i++)
            may_select &= evaluate_plan_condition(plans.items[i], dims).min < 0;
        if (may_select)
            return true;
    }
    return false;
}

static void run_job(Compiler *c, void *argument) {
    Job *job = argument;
    job->verdict = VERDICT_REFUSED;
    PlanFilter filter = {may_select_plan, job};
    SubjectFunctions functions = subject_load(c, write_module(c, job), job->cpu, (FrontendOptions){0}, &filter);
    VERIFY(c, functions.count == job->count);
    job->verdict = VERDICT_BUG;
    FOR_EACH (function, functions)
        if (function.diagnostic)
            fail(c, "%s", function.diagnostic);
    job->verdict = VERDICT_DIFFERS;
    c->pass = "the reference";
    for (int i = 0; i < job->count; i++)
        for (int call = 0; call < CALL_COUNT; call++)
            check_call(make_trial(&functions.items[i], &job->programs[i], call), job->tally);
    job->verdict = VERDICT_AGREES;
}

static _Noreturn void run_child(Job *job, bool is_quiet) {
    Compiler compiler = {0};
    if (is_quiet)
        close(STDERR_FILENO);
    setrlimit(RLIMIT_CPU, &(struct rlimit){SECONDS_ALLOWED, SECONDS_ALLOWED + 1});
    Outcome outcome = compiler_protect(&compiler, run_job, job);
    if (outcome != OUTCOME_OK && !is_quiet)
        fputs(compiler.diagnostic, stderr);
    compiler_free(&compiler);
    exit(FIRST_VERDICT_STATUS + (int)(outcome == OUTCOME_BUG ? VERDICT_BUG : job->verdict));
}

Verdict programs_check(const RandomProgram *programs, int count, const char *cpu, bool is_quiet, Tally *tally) {
    Tally *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    fflush(NULL);
    pid_t child = shared == MAP_FAILED ? -1 : fork();
    if (child == 0) {
        *shared = *tally;
        run_child(&(Job){.programs = programs, .count = count, .cpu = cpu, .tally = shared}, is_quiet);
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0) {
        perror("cannot run a child process");
        exit(EXIT_FAILURE);
    }
    if (WIFSIGNALED(status) && !is_quiet)
        fprintf(stderr, "%s\n", strsignal(WTERMSIG(status)));
    bool has_verdict = WIFEXITED(status) && WEXITSTATUS(status) >= FIRST_VERDICT_STATUS;
    Verdict verdict = has_verdict ? WEXITSTATUS(status) - FIRST_VERDICT_STATUS : VERDICT_CRASH;
    if (verdict == VERDICT_AGREES)
        *tally = *shared;
    munmap(shared, sizeof *shared);
    return verdict;
}
