// Checks that a call's int arithmetic fits 64 bits. Python's ints don't wrap, but those of the generated code do.
//
// Shapes have a tighter limit, in sizes.c. This covers the other expressions: numbers, and the indices and conditions
// that depend on an int parameter.
#include "passes/host/host.h"

#include <math.h>

#define MAX_MAGNITUDE (0x1p63 - 0x1p20) // the margin exceeds the rounding error of the f64 bound

typedef struct OverflowCheck {
    Host *host;
    Map magnitudes;      // by size
    Inst *max_magnitude; // NULL until one needs checking
} OverflowCheck;

static Inst *emit_magnitude(OverflowCheck *check, Size size);

static Inst *emit_atom_magnitude(OverflowCheck *check, const Atom *atom) {
    Builder *b = &check->host->b;
    if (atom->kind == ATOM_INDEX || (atom->kind == ATOM_SYMBOL && atom->symbol.is_computed))
        return emit_magnitude(check, atom->kind == ATOM_INDEX ? atom->a : size_upper_bound(atom->size));
    if (atom->kind != ATOM_SYMBOL) {
        Inst *left = emit_magnitude(check, atom->a), *right = emit_magnitude(check, atom->b);
        if (atom->size->axes || atom->size->is_computed)
            return emit_binary(b, OP_MAX, left, right);
    }
    return emit_unary(b, OP_ABS, emit_cast(b, emit_size(b, atom->size), DTYPE_F64));
}

// An f64 that is at least the magnitude of `size` and of each partial sum of its terms.
static Inst *emit_magnitude(OverflowCheck *check, Size size) {
    Builder *b = &check->host->b;
    Inst *sum = MAP_GET(&check->magnitudes, size);
    if (sum)
        return sum;
    sum = emit_float(b, TYPE_F64, fabs((double)size->constant));
    for (const Term *term = size->terms; term < size->terms + size->term_count; term++) {
        Inst *product = emit_float(b, TYPE_F64, fabs((double)term->coefficient));
        for (int i = 0; i < term->degree; i++)
            product = emit_binary(b, OP_MUL, product, emit_atom_magnitude(check, term->factors[i]));
        sum = emit_binary(b, OP_ADD, sum, product);
    }
    MAP_PUT(b->compiler, &check->magnitudes, size, sum);
    if (!size_is_constant(size) && !size_as_atom(size)) // an atom fits if its operands do
        check->max_magnitude = check->max_magnitude ? emit_binary(b, OP_MAX, check->max_magnitude, sum) : sum;
    return sum;
}

static bool depends_on_int_parameter(Size size) {
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols)
        if (size_as_atom(symbol)->symbol.max == INT64_MAX)
            return true;
    return false;
}

static void add_expression(OverflowCheck *check, Size size, bool is_number) {
    if (!size_is_constant(size) && !MAP_GET(&check->magnitudes, size) && (is_number || depends_on_int_parameter(size)))
        emit_magnitude(check, size);
}

static void add_region(OverflowCheck *check, const Region *region) {
    if (region->trip_count)
        add_expression(check, region->trip_count, false);
    FOR_EACH (requirement, region->requirements)
        add_expression(check, requirement.nonnegative, false);
}

void host_check_int_overflow(Host *host) {
    OverflowCheck check = {.host = host};
    FOR_EACH (node, host->signature->graph->nodes) {
        if (node->kind == NODE_INDEX)
            add_expression(&check, node->index, !node->index->axes);
        if (node->kind == NODE_LOOP)
            add_region(&check, node->body);
        if (node->kind != NODE_VIEW && node->kind != NODE_UPDATE)
            continue;
        for (int axis = 0; axis < node->map->rank; axis++)
            add_expression(&check, node->map->index[axis], false);
        FOR_EACH (condition, node->map->conditions)
            add_expression(&check, condition, !condition->axes);
    }
    if (!check.max_magnitude)
        return;
    Inst *overflows = emit_binary(&host->b, OP_LE, emit_float(&host->b, TYPE_F64, MAX_MAGNITUDE), check.max_magnitude);
    host_fail_if(host, overflows, TDSL_ERROR_SIZE, host_describe_sizes(host, "an int result does not fit in 64 bits"));
}
