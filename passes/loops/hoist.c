// Loop-invariant code motion for kernels. The graph has no invariant nodes in a loop, but a schedule may add some work,
// such as packing a weight. Such a kernel moves to the front of the body, and runs once before the first iteration.
#include "passes/loops/loops.h"

enum { MAX_HOISTED_BYTES = 64 << 20 }; // bounds the workspace, since all the hoisted copies are live together

static bool is_invariant_size(const Program *program, Size size) {
    return !size_depends_on(size, program->call->loop->region);
}

static bool is_invariant_load(const Program *program, const Expr *load) {
    const Tensor *tensor = load->tensor;
    bool is_invariant = tensor->memory.kind == MEMORY_PARAMETER
                            ? !program->graph->parameters.items[tensor->memory.index].update
                            : tensor->memory.kind != MEMORY_WORKSPACE;
    for (int d = 0; d < tensor->shape.rank; d++)
        is_invariant &= is_invariant_size(program, load->index[d]);
    return is_invariant;
}

static double estimate_capture_bytes(const Program *program) {
    double bytes = 0;
    for (int i = 0; i < program->call->arguments.count; i++)
        bytes += program->call->is_buffer[i] ? 0 : tensor_estimate_bytes(program->call->arguments.items[i]);
    return bytes;
}

static bool is_invariant_expr(const Program *program, const Shape *domain, const Expr *expr) {
    FOR_EACH_BIT (p, expr->axes)
        if (!is_invariant_size(program, domain->sizes[p]))
            return false;
    ExprList exprs = expr_flatten(program->exprs, &expr, 1);
    FOR_EACH (operand, exprs)
        if (operand->kind == EXPR_LOAD ? !is_invariant_load(program, operand)
                                       : !is_invariant_size(program, operand->size))
            return false;
    return true;
}

bool can_hoist_expr(const Program *program, const Shape *domain, const Expr *expr) {
    if (!program_is_loop(program) || !is_enabled(program->compiler, "hoist-kernels") ||
        !is_invariant_expr(program, domain, expr))
        return false;
    bool is_small = shape_estimate_elements(domain, expr->axes) * dtype_bytes(expr->dtype) <=
                    (double)program->target->l3_bytes / 32;
    return is_small || estimate_capture_bytes(program) <= MAX_HOISTED_BYTES;
}

// Whether the kernel computes one of another's `stages_before`, which has no dependences, from invariant values.
static bool is_hoistable(const Program *program, const Kernel *kernel) {
    const Stage *stage = kernel->stages.items[0].stage;
    bool is_in_program = stage->id < program->stages.count && program->stages.items[stage->id] == stage;
    return !is_in_program && stage->kind == STAGE_MAP && stage->body->axes == shape_axes(&stage->domain) &&
           can_hoist_expr(program, &stage->domain, stage->body);
}

void hoist_kernels(Program *program) {
    if (!program_is_loop(program))
        return;
    KernelList hoisted = {0}, others = {0};
    FOR_EACH (kernel, program->kernels) {
        KernelList *list = is_hoistable(program, kernel) ? &hoisted : &others;
        APPEND(program->compiler, *list, kernel);
    }
    program->hoisted_kernel_count = hoisted.count;
    FOR_EACH (kernel, others)
        APPEND(program->compiler, hoisted, kernel);
    program->kernels = hoisted;
    for (int id = 0; id < hoisted.count; id++)
        hoisted.items[id]->id = id;
}

KernelList get_hoisted_kernels(const Program *body) {
    return (KernelList){body->kernels.items, body->hoisted_kernel_count, body->hoisted_kernel_count};
}

KernelList get_iterated_kernels(const Program *body) {
    int count = body->kernels.count - body->hoisted_kernel_count;
    return (KernelList){count ? body->kernels.items + body->hoisted_kernel_count : NULL, count, count};
}
