// Stores an operand of a contraction in 16 bits if it has been rounded to that, so that tensor cores take it directly.
#include "passes/gpu/schedule.h"
#include "passes/passes.h"

static bool can_redirect_loads(const Stage *reader, const Tensor *tensor) {
    FOR_EACH (load, reader->loads)
        if (load->tensor == tensor && load->operand_count > (load->guard && !load->guard->has_loads))
            return false;
    return !kind_is_sequential(reader->kind) && !reader->base;
}

static bool should_narrow(const Stage *stage) {
    const Tensor *output = stage->output;
    if (stage->kind != STAGE_MAP || output->escapes || is_output_overwritten(stage) ||
        strip_widening(stage->body) == stage->body)
        return false;
    bool has_contraction = false;
    FOR_EACH (reader, output->readers) {
        if (!can_redirect_loads(reader, output))
            return false;
        has_contraction |= reader->contraction.left && reader->contraction.reuses_loads;
    }
    return has_contraction;
}

static void narrow_output(Program *program, Stage *stage) {
    Tensor *wide = stage->output;
    stage->body = strip_widening(stage->body);
    stage->output = tensor_clone(program, wide);
    stage->output->dtype = stage->body->dtype;
    stage_analyze(program, stage);
    FOR_EACH (reader, wide->readers) {
        Map replacements = {0};
        FOR_EACH (load, reader->loads) {
            if (load->tensor != wide)
                continue;
            const Expr *narrow = expr_load(program->exprs, stage->output, load->index, load->guard);
            MAP_PUT(program->compiler, &replacements, load, expr_op(OP_CAST, wide->dtype, &narrow));
        }
        reader->body = expr_replace(reader->body, &replacements);
        stage_analyze(program, reader);
    }
}

void narrow_operands(Program *program) {
    bool has_changed = false;
    FOR_EACH (stage, program->stages) {
        if (should_narrow(stage)) {
            narrow_output(program, stage);
            has_changed = true;
        }
    }
    if (has_changed)
        order_stages(program);
}
