// Scalar replacement in a kernel that runs a whole loop. A tiny body's time is the latency of its dependence chain, and
// each store and load on that chain adds to it. So the body's nests are fully unrolled, which makes their addresses
// constant. Then stores are forwarded to loads, and what one iteration stores for the next stays in variables.
#include "ir/loops_rewrite.h"
#include "passes/cpu/lower/lower.h"

enum { MAX_UNROLLED_INSTS = 1500 }; // empirical; it also bounds compile time
enum { MAX_CARRIED_STORES = 16 };   // of one tensor. More would be spilled

// ---- Unrolling

static int64_t count_iterations(Inst *const *bounds) {
    for (int i = 0; i < 3; i++)
        if (bounds[i]->kind != INST_CONSTANT)
            return -1;
    return MAX(bounds[1]->constant.i - bounds[0]->constant.i + bounds[2]->constant.i - 1, 0) / bounds[2]->constant.i;
}

// Returns the number of instructions once the loops of constant length are unrolled.
static double count_unrolled_insts(const Block *block) {
    double count = block ? block->insts.count : 0;
    for (int i = 0; block && i < block->insts.count; i++) {
        const Inst *inst = block->insts.items[i];
        double iteration_count =
            inst->kind == INST_LOOP && block->depth > 0 ? (double)count_iterations(inst->operands) : 1;
        if (inst->kind == INST_LOOP || inst->kind == INST_IF)
            count += MAX(iteration_count, 1) * count_unrolled_insts(inst->body) + count_unrolled_insts(inst->else_body);
    }
    return count;
}

// The kernel's own loop is the only one in the function's outermost block.
static bool is_kernel_loop(const Inst *inst) {
    return inst->kind == INST_LOOP && inst->body->depth == 1;
}

static bool unroll_loop(Rewriter *rewriter, const Inst *inst) {
    if (inst->kind != INST_LOOP || is_kernel_loop(inst) || inst->operand_count > 3 ||
        count_iterations(inst->operands) < 0)
        return false;
    for (int64_t i = 0; i < count_iterations(inst->operands); i++) {
        rewriter->values[inst->id] =
            emit_i64(&rewriter->b, inst->operands[0]->constant.i + i * inst->operands[2]->constant.i);
        rewrite_block(rewriter, inst->body);
    }
    return true;
}

static const Function *unroll_loops(Compiler *c, const Function *function) {
    if (count_unrolled_insts(&function->body) > MAX_UNROLLED_INSTS)
        return function;
    Rewriter rewriter = rewriter_new(c, function, unroll_loop);
    rewrite_block(&rewriter, &function->body);
    return rewriter.b.function;
}

// ---- Analysis

typedef LIST(const Inst *) ConstInstList;

// The memory at one of the kernel's pointers: an argument, or scratch.
typedef struct Allocation {
    bool is_ineligible; // the loop has an access that is conditional, or that is not at a constant offset
    ConstInstList stores;
} Allocation;

typedef struct Promoter {
    Rewriter rewriter; // first, so that the hook can convert a pointer to it
    const Inst *scratch;
    Allocation *allocations; // by the id of the pointer
    Map elements;            // from an Address to the Element that it holds at this point of the loop
} Promoter;

typedef struct Address {
    const Inst *base;
    int64_t offset; // in bytes, or INT64_MIN if it is not constant
} Address;

typedef struct Element {
    Inst *vector;
    int lane;
} Element;

static Address resolve_address(const Inst *pointer) {
    Address address = {pointer, 0};
    for (; address.base->kind == INST_ADDRESS; address.base = address.base->operands[0]) {
        const Inst *index = address.base->operands[1];
        bool is_constant = index->kind == INST_CONSTANT && address.offset != INT64_MIN;
        address.offset = is_constant ? address.offset + index->constant.i * address.base->element_bytes : INT64_MIN;
    }
    return address;
}

// Returns the number of active lanes of a load or a store, if they are a known prefix of the vector. Otherwise -1.
static int count_accessed_lanes(const Inst *access) {
    bool is_store = access->kind == INST_STORE;
    int lanes = is_store ? access->operands[1]->type.lanes : access->type.lanes;
    if (access->operand_count == 1 + is_store)
        return lanes;
    const Inst *mask = access->operands[1 + is_store];
    bool is_prefix =
        inst_is_op(mask, OP_LT) && mask->operands[0]->kind == INST_IOTA && mask->operands[1]->kind == INST_CONSTANT;
    return is_prefix ? (int)MIN(MAX(mask->operands[1]->constant.i, 0), lanes) : -1;
}

static bool is_load_or_store(const Inst *inst) {
    return inst->kind == INST_LOAD || inst->kind == INST_STORE;
}

static bool is_in_loop(const Inst *inst) {
    return inst->block->depth > 0;
}

static void analyze_inst(const Inst *inst, void *context) {
    Promoter *promoter = context;
    for (int i = 0; i < inst->operand_count && inst->kind != INST_ADDRESS && inst->kind != INST_PREFETCH; i++) {
        if (inst->operands[i]->type.dtype != DTYPE_POINTER)
            continue;
        Address address = resolve_address(inst->operands[i]);
        Allocation *allocation = &promoter->allocations[address.base->id];
        allocation->is_ineligible |= i > 0 || !is_load_or_store(inst) || inst->block->depth > 1 ||
                                     address.offset == INT64_MIN || count_accessed_lanes(inst) < 0;
        if (inst->kind == INST_STORE && is_in_loop(inst))
            APPEND(promoter->rewriter.b.compiler, allocation->stores, inst);
    }
}

static bool is_promoted(const Promoter *promoter, const Inst *base) {
    const Allocation *allocation = &promoter->allocations[base->id];
    bool is_argument = base->kind == INST_LOAD && !is_in_loop(base);
    return !allocation->is_ineligible && allocation->stores.count > 0 &&
           (base == promoter->scratch || (is_argument && allocation->stores.count <= MAX_CARRIED_STORES));
}

// ---- Forwarding

static void record_store(Promoter *promoter, const Inst *store, Inst *value) {
    Compiler *c = promoter->rewriter.b.compiler;
    Address address = resolve_address(store->operands[0]);
    for (int lane = 0; lane < count_accessed_lanes(store); lane++, address.offset += dtype_bytes(value->type.dtype))
        MAP_PUT(c, &promoter->elements, address, CLONE(c, ((Element){value, lane})));
}

// Returns a vector of `elements`, with one shuffle for each source. A lane with no `vector` may have any value.
static Inst *assemble_vector(Builder *b, Type type, Element *elements) {
    Inst *result = NULL;
    for (int first = 0; first < type.lanes; first++) {
        Inst *source = elements[first].vector;
        if (!source)
            continue;
        int mask[MAX_LANES];
        for (int lane = 0; lane < type.lanes; lane++) {
            bool is_from_source = elements[lane].vector == source;
            mask[lane] = is_from_source ? (result ? type.lanes : 0) + elements[lane].lane
                         : result       ? lane
                                        : MIN(lane, source->type.lanes - 1);
            elements[lane].vector = is_from_source ? NULL : elements[lane].vector;
        }
        result = type.lanes == 1 ? emit_lane(b, source, mask[0])
                                 : emit_shuffle(b, result ? result : source, source, type.lanes, mask);
    }
    return result ? result : emit_int(b, type, 0);
}

// An element that the loop never stores is still in memory, or is padding in scratch.
static Inst *forward_load(Promoter *promoter, const Inst *load) {
    Builder *b = &promoter->rewriter.b;
    Address address = resolve_address(load->operands[0]);
    Element elements[MAX_LANES];
    Inst *loaded = NULL;
    for (int lane = 0; lane < load->type.lanes; lane++, address.offset += dtype_bytes(load->type.dtype)) {
        const Element *stored = MAP_GET(&promoter->elements, address);
        if (lane >= count_accessed_lanes(load)) {
            elements[lane] = (Element){emit_int(b, load->type, 0), lane};
        } else if (stored && stored->vector->type.dtype == load->type.dtype) {
            elements[lane] = *stored;
        } else {
            if (!loaded && address.base != promoter->scratch)
                loaded = rewriter_copy_inst(&promoter->rewriter, load);
            elements[lane] = (Element){loaded, lane};
        }
    }
    return assemble_vector(b, load->type, elements);
}

// ---- Rewriting

// Gives each store to a promoted argument a variable, which is loaded before the loop and stored after it.
static void promote_loop(Promoter *promoter, const Inst *loop) {
    Rewriter *rewriter = &promoter->rewriter;
    Builder *b = &rewriter->b;
    ConstInstList stores = {0};
    InstList variables = {0};
    FOR_EACH (inst, loop->body->insts) {
        const Inst *base = inst->kind == INST_STORE ? resolve_address(inst->operands[0]).base : NULL;
        if (!base || base == promoter->scratch || !is_promoted(promoter, base))
            continue;
        Inst *address = rewriter_get_operand(rewriter, inst, 0), *mask = rewriter_get_operand(rewriter, inst, 2);
        APPEND(b->compiler, stores, inst);
        APPEND(b->compiler, variables, emit_variable(b, emit_load(b, inst->operands[1]->type, address, mask)));
    }
    Inst *copy = rewriter_begin_loop(rewriter, loop);
    for (int i = 0; i < stores.count; i++)
        record_store(promoter, stores.items[i], emit_get(b, variables.items[i]));
    rewrite_block(rewriter, loop->body);
    for (int i = 0; i < stores.count; i++)
        emit_set(b, variables.items[i], rewriter_get_operand(rewriter, stores.items[i], 1));
    end_loop(b, copy);
    for (int i = 0; i < stores.count; i++)
        emit_store(b, rewriter_get_operand(rewriter, stores.items[i], 0), emit_get(b, variables.items[i]),
                   rewriter_get_operand(rewriter, stores.items[i], 2));
}

// The addresses need not be valid if the loop has no iterations.
static void promote_nonempty_loop(Promoter *promoter, const Inst *loop) {
    Rewriter *rewriter = &promoter->rewriter;
    Builder *b = &rewriter->b;
    Inst *condition = rewriter_get_operand(rewriter, loop, 3);
    Inst *is_in_range =
        emit_binary(b, OP_LT, rewriter_get_operand(rewriter, loop, 0), rewriter_get_operand(rewriter, loop, 1));
    Inst *branch = begin_if(b, emit_mask_and(b, is_in_range, condition ? emit_get(b, condition) : NULL));
    promote_loop(promoter, loop);
    end_if(b, branch);
}

static bool promote_inst(Rewriter *rewriter, const Inst *inst) {
    Promoter *promoter = (Promoter *)rewriter;
    if (is_kernel_loop(inst))
        promote_nonempty_loop(promoter, inst);
    else if (!is_load_or_store(inst) || !is_in_loop(inst) ||
             !is_promoted(promoter, resolve_address(inst->operands[0]).base))
        return false;
    else if (inst->kind == INST_STORE)
        record_store(promoter, inst, rewriter_get_operand(rewriter, inst, 1));
    else
        rewriter->values[inst->id] = forward_load(promoter, inst);
    return true;
}

Function *promote_to_registers(Compiler *c, Function *function) {
    if (function->target->is_fallback || !is_enabled(c, "promote-to-registers"))
        return function;
    const Function *unrolled = unroll_loops(c, function);
    Promoter promoter = {rewriter_new(c, unrolled, promote_inst),
                         LAST(unrolled->parameters),
                         NEW_ARRAY(c, Allocation, unrolled->inst_count),
                         {0}};
    block_walk(&unrolled->body, analyze_inst, &promoter);
    bool is_any_promoted = false;
    FOR_EACH (inst, unrolled->body.insts)
        is_any_promoted |= is_promoted(&promoter, inst);
    if (!is_any_promoted)
        return function;
    rewrite_block(&promoter.rewriter, &unrolled->body);
    return promoter.rewriter.b.function;
}
