// The verifier of tile programs. It checks the invariants of the passes that have run so far.
#include "ir/tile.h"

static bool has_code(const Stage *stage) {
    return stage->kind != STAGE_LOOP || stage->call;
}

static void verify_stage(const Program *program, const Stage *stage) {
    Compiler *c = program->compiler;
    VERIFY(c, program->stages.items[stage->id] == stage);
    VERIFY(c, (stage->body->axes & ~shape_axes(&stage->domain)) == 0);
    VERIFY(c, stage->kind == STAGE_SORT || stage->kind == STAGE_LOOP || stage->body->dtype == stage->output->dtype);
    VERIFY(c, !stage->base || (stage->base->is_overwritten && stage->base->storage == stage->output->storage));
    FOR_EACH (dependence, stage->dependences) {
        VERIFY(c, dependence.source->id < stage->id);
        if (!stage->kernel || !has_code(stage) || !has_code(dependence.source))
            continue;
        VERIFY(c, dependence.source->kernel->id <= stage->kernel->id);
        VERIFY(c, dependence.kind != DEPENDS_ON_HOST || dependence.source->kernel != stage->kernel);
    }
    VERIFY(c, !stage->kernel || kernel_find_stage(stage->kernel, stage));
}

static void verify_schedule(const Program *program, const Nest *nest) {
    Compiler *c = program->compiler;
    const Schedule *schedule = &nest->schedule;
    Axes looped = schedule->flattened;
    for (int i = 0; i < schedule->loop_count; i++) {
        VERIFY(c, !(looped & AXIS(schedule->loops[i])));
        looped |= AXIS(schedule->loops[i]);
    }
    VERIFY(c, looped == shape_axes(&nest->domain));
    VERIFY(c, schedule->vector_count >= 1 && schedule->unroll_factor >= 1);
    VERIFY(c, schedule->vector_axis != NO_AXIS || schedule->lanes == 1);
    VERIFY(c, schedule->unroll_axis == NO_AXIS || !(nest->reduction_axes & AXIS(schedule->unroll_axis)));
}

// `written` has the scratch tensors that earlier nests wrote.
static void verify_nest(const Program *program, const Nest *nest, Map *written) {
    Compiler *c = program->compiler;
    Nest analyzed = *nest;
    nest_analyze(program, &analyzed);
    VERIFY(c, nest->node->nest == nest && nest->statements.count > 0);
    VERIFY(c, analyzed.exprs.count == nest->exprs.count && analyzed.contraction.left == nest->contraction.left);
    if (nest->schedule.lanes)
        verify_schedule(program, nest);
    bool is_scan = nest->statements.items[0].kind == STAGE_SCAN;
    FOR_EACH (expr, analyzed.exprs) {
        VERIFY(c, (expr->axes & ~shape_axes(&nest->domain)) == 0);
        MemorySpace space = expr->kind == EXPR_LOAD ? expr->tensor->memory_space : SPACE_GLOBAL;
        VERIFY(c, space != SPACE_REGISTER || nest_is_epilogue(nest) || is_scan);
        VERIFY(c, space != SPACE_SCRATCH || MAP_GET(written, expr->tensor));
    }
    FOR_EACH (statement, nest->statements) {
        VERIFY(c, statement.target->memory_space != SPACE_REGISTER || is_scan || nest->node->children.count > 0 ||
                      nest_is_epilogue(nest));
        MAP_PUT(c, written, statement.target, nest);
    }
}

void kernel_verify(const Program *program, const Kernel *kernel) {
    FOR_EACH (fused, kernel->stages)
        for (int k = 0; k < kernel->axis_count; k++)
            VERIFY(program->compiler,
                   fused.tiling.axis[k] != NO_AXIS && fused.tiling.axis[k] < fused.stage->domain.rank);
    Map written = {0};
    FOR_EACH (nest, kernel->nests)
        verify_nest(program, nest, &written);
}

// `is_written` is by tensor id.
static void verify_operands(const Program *program, const Kernel *kernel, bool *is_written) {
    FOR_EACH (operand, kernel->operands) {
        is_written[operand.tensor->id] |= operand.is_written;
        VERIFY(program->compiler, operand.tensor->memory.kind != MEMORY_WORKSPACE || is_written[operand.tensor->id]);
    }
}

void program_verify(const Program *program) {
    FOR_EACH (stage, program->stages)
        verify_stage(program, stage);
    bool *is_written = NEW_ARRAY(program->compiler, bool, program->tensors.count);
    FOR_EACH (kernel, program->kernels) {
        VERIFY(program->compiler, program->kernels.items[kernel->id] == kernel);
        if (!kernel->representative)
            kernel_verify(program, kernel);
        verify_operands(program, kernel, is_written);
    }
    FOR_EACH (kernel, program->message_kernels)
        verify_operands(program, kernel, is_written);
}
