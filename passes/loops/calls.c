// Schedules the stages that call an outlined loop. The body is a program of its own, whose workspace is in its
// parent's.
#include "passes/loops/loops.h"
#include "passes/pipeline.h"

bool program_is_loop(const Program *program) {
    return program->call && !program->call->loop->region->is_branch;
}

double estimate_iterations(const Program *program) {
    enum { MAX_ASSUMED_ITERATIONS = 16 }; // a run-time length may be short, whatever its hint
    if (!program_is_loop(program))
        return 1;
    Size trip_count = program->call->loop->region->trip_count;
    return trip_count ? (double)MIN(MAX(size_interval(trip_count).max, 1), MAX_ASSUMED_ITERATIONS)
                      : MAX_ASSUMED_ITERATIONS;
}

static void add_operand(Program *program, Kernel *kernel, Tensor *tensor, bool is_written) {
    APPEND(program->compiler, kernel->operands, (Operand){tensor, is_written});
    APPEND(program->compiler, kernel->formals, tensor);
}

// A size in the body may be negative if the loop has no iterations.
static Tensor *create_slot_tensor(Program *program, Size bytes) {
    Shape shape = {1, {size_is_nonnegative(bytes) ? bytes : size_clamp_unconditionally(bytes)}};
    return tensor_new(program, DTYPE_U8, &shape);
}

void schedule_loop_stage(Program *program, Kernel *kernel) {
    const Stage *stage = kernel->stages.items[0].stage;
    LoopCall *call = stage->call;
    kernel->representative = kernel;
    kernel->id = program->kernels.count;
    if (!call)
        return;
    APPEND(program->compiler, program->kernels, kernel);
    call->program = pipeline_schedule_body(program, call);
    call->runs_in_one_launch = should_run_in_one_launch(call);
    add_operand(program, kernel, stage->output, true);
    for (int i = 0; i < call->arguments.count; i++)
        add_operand(program, kernel, call->arguments.items[i], call->is_buffer[i]);
    FOR_EACH (output, call->outputs)
        add_operand(program, kernel, output, true);
    FOR_EACH (bytes, call->program->plan->slots) {
        APPEND(program->compiler, call->slots, create_slot_tensor(program, bytes));
        add_operand(program, kernel, LAST(call->slots), true);
    }
}
