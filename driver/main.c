// tdslc.
#include "driver/commands.h"
#include "driver/progress.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_BAD_INPUT = 1, EXIT_USAGE = 2, EXIT_BUG = 3 };

typedef struct Invocation {
    int count;
    char **arguments;
    Options options;
} Invocation;

static void parse_command_line(Compiler *c, void *argument) {
    Invocation *invocation = argument;
    invocation->options = options_parse(c, invocation->count, invocation->arguments);
}

static void run_command(Compiler *c, void *argument) {
    const Options *options = argument;
    switch (options->command) {
    case COMMAND_COMPILE: command_compile(c, options); break;
    case COMMAND_CHECK: command_check(c, options); break;
    case COMMAND_RUN: command_run(c, options); break;
    case COMMAND_BENCH: command_bench(c, options); break;
    case COMMAND_NONE: break;
    }
}

static int run_invocation(Compiler *c, Invocation *invocation) {
    if (compiler_protect(c, parse_command_line, invocation) != OUTCOME_OK)
        return EXIT_USAGE;
    Outcome outcome = compiler_protect(c, run_command, &invocation->options);
    return outcome == OUTCOME_OK ? 0 : outcome == OUTCOME_BAD_INPUT ? EXIT_BAD_INPUT : EXIT_BUG;
}

int main(int count, char **arguments) {
    signal(SIGXFSZ, SIG_IGN); // so that a file that grows past its limit is a failed write like any other
    signal(SIGCHLD, SIG_DFL); // a parent that ignores it would hide the linker's status
    Compiler compiler = {.disabled_optimization = getenv("TDSL_DISABLE")};
    if (getenv("TDSL_TIME_PASSES"))
        compiler_start_timing(&compiler);
    int status = run_invocation(&compiler, &(Invocation){.count = count, .arguments = arguments});
    progress_clear();
    if (status)
        fputs(compiler.diagnostic, stderr);
    else if (compiler.timer)
        compiler_print_timing(&compiler);
    compiler_free(&compiler);
    return status;
}
