// Checking the run-time sizes of a call.
//
// Sizes are computed in integers that wrap. The same expressions in f64, with every sign made positive, bound all
// their intermediate values, so one comparison shows that none of them overflowed.
#include "passes/host/host.h"

#include <math.h>

static void guard_operand(Host *host, Size size) {
    const Atom *atom = size_as_atom(size);
    if (!atom || atom->kind != ATOM_SYMBOL)
        host_guard_size(host, size, 1);
}

static Inst *emit_atom_magnitude(Host *host, const Atom *atom) {
    if (atom->kind != ATOM_SYMBOL) {
        guard_operand(host, atom->a);
        guard_operand(host, atom->b);
    }
    return emit_unary(&host->b, OP_ABS, emit_cast(&host->b, emit_size(&host->b, atom->size), DTYPE_F64));
}

void host_guard_size(Host *host, Size size, int count) {
    Builder *b = &host->b;
    if (count == 1 && (size_is_constant(size) || MAP_GET(&host->guarded_sizes, size)))
        return;
    MAP_PUT(b->compiler, &host->guarded_sizes, size, size);
    Inst *sum = emit_float(b, TYPE_F64, count * fabs((double)size->constant));
    for (const Term *term = size->terms; term < size->terms + size->term_count; term++) {
        Inst *product = emit_atom_magnitude(host, term->factors[0]);
        for (int i = 1; i < term->degree; i++)
            product = emit_binary(b, OP_MUL, product, emit_atom_magnitude(host, term->factors[i]));
        sum = emit_fma(b, product, emit_float(b, TYPE_F64, count * fabs((double)term->coefficient)), sum);
    }
    host->guarded_magnitude = host->guarded_magnitude ? emit_binary(b, OP_ADD, host->guarded_magnitude, sum) : sum;
}

Message host_describe_sizes(const Host *host, const char *problem) {
    Text text = {.compiler = host->b.compiler};
    Message message = {0};
    text_add(&text, "%s", problem);
    FOR_EACH (slot, host->signature->slots) {
        if (!slot_is_size(&slot))
            continue;
        text_add(&text, "%s %s = {}", message.values.count ? "," : ":", slot.name);
        APPEND(text.compiler, message.values, slot.size);
    }
    message.text = text_string(&text);
    return message;
}

void host_check_guarded_sizes(Host *host) {
    if (!host->guarded_magnitude)
        return;
    Builder *b = &host->b;
    Inst *fits = emit_binary(b, OP_LT, host->guarded_magnitude, emit_float(b, TYPE_F64, (double)SIZE_LIMIT));
    host->guarded_magnitude = NULL;
    host_fail_if(host, emit_unary(b, OP_NOT, fits), TDSL_ERROR_SIZE,
                 host_describe_sizes(host, "the sizes are too large"));
}

Size slot_bytes(const Signature *signature, const AbiSlot *slot) {
    return size_times(shape_count_elements(signature->graph->sizes, &slot->shape), dtype_bytes(slot->dtype));
}

static void check_requirement(Host *host, Size nonnegative, Message message) {
    Builder *b = &host->b;
    guard_operand(host, nonnegative);
    host_check_guarded_sizes(host);
    host_fail_if(host, emit_binary(b, OP_LT, emit_size(b, nonnegative), emit_i64(b, 0)), TDSL_ERROR_SIZE, message);
}

Function *build_size_check(const Signature *signature, const char *name) {
    const Graph *graph = signature->graph;
    Compiler *c = graph->compiler;
    Host host = host_new_helper(signature, name, TYPE_BOOL);
    host.b.sizes_unverified = true;
    host_bind_sizes(&host);
    FOR_EACH (dim, graph->dims) {
        Message message = {.text = format(c, "the size %s is {}, but can't be negative", size_string(dim))};
        APPEND(c, message.values, dim);
        check_requirement(&host, dim, message);
    }
    FOR_EACH (requirement, graph->requirements)
        check_requirement(&host, requirement.nonnegative, requirement.message);

    FOR_EACH (dim, graph->dims)
        host_guard_size(&host, dim, 1);
    FOR_EACH (slot, signature->slots)
        if (slot_is_tensor(&slot))
            host_guard_size(&host, slot_bytes(signature, &slot), 1);
    // Even a tensor that is never stored has loops over its elements, so their count must not overflow.
    FOR_EACH (node, graph->nodes)
        host_guard_size(&host, size_upper_bound(shape_count_elements(graph->sizes, &node->shape)), 1);
    host_check_guarded_sizes(&host);
    host_check_int_overflow(&host);
    emit_return(&host.b, emit_int(&host.b, TYPE_BOOL, true));
    return host.b.function;
}
