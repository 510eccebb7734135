// Traversal, comparison and hashing of functions, so that equal kernels are compiled once.
#include "ir/loops.h"

#include <string.h>

void block_walk(const Block *block, void (*visit)(const Inst *, void *), void *context) {
    FOR_EACH (inst, block->insts) {
        visit(inst, context);
        if (inst->kind != INST_LOOP && inst->kind != INST_IF)
            continue;
        block_walk(inst->body, visit, context);
        if (inst->else_body)
            block_walk(inst->else_body, visit, context);
    }
}

typedef struct ReachableSet {
    Compiler *compiler;
    FunctionList functions;
    Map visited;
} ReachableSet;

static void add_function(ReachableSet *reachable, Function *function) {
    if (MAP_GET(&reachable->visited, function))
        return;
    MAP_PUT(reachable->compiler, &reachable->visited, function, function);
    APPEND(reachable->compiler, reachable->functions, function);
}

static void add_callee(const Inst *inst, void *reachable) {
    if ((inst->kind == INST_CALL || inst->kind == INST_FUNCTION_ADDRESS) && inst->callee)
        add_function(reachable, inst->callee);
}

FunctionList collect_reachable_functions(Compiler *c, FunctionList roots) {
    ReachableSet reachable = {.compiler = c};
    FOR_EACH (root, roots)
        add_function(&reachable, root);
    for (int i = 0; i < reachable.functions.count; i++)
        block_walk(&reachable.functions.items[i]->body, add_callee, &reachable);
    return reachable.functions;
}

// Returns the integer attribute of `inst`, or 0 if its kind has none.
static int64_t get_immediate(const Inst *inst) {
    switch (inst->kind) {
    case INST_CONSTANT: return inst->constant.i;
    case INST_PARAMETER: return inst->parameter;
    case INST_SCALAR_OP: return 2 * inst->op + inst->cannot_overflow;
    case INST_ADDRESS: return inst->element_bytes;
    case INST_DATA:
    case INST_STACK: return inst->byte_count;
    default: return 0;
    }
}

static bool are_blocks_equal(const Block *a, const Block *b);

static bool are_attributes_equal(const Inst *a, const Inst *b) {
    switch (a->kind) {
    case INST_DATA: return a->bytes == b->bytes || memcmp(a->bytes, b->bytes, a->byte_count) == 0;
    case INST_SHUFFLE: return memcmp(a->shuffle_mask, b->shuffle_mask, a->type.lanes * sizeof *a->shuffle_mask) == 0;
    case INST_LOOP:
    case INST_IF: return are_blocks_equal(a->body, b->body) && are_blocks_equal(a->else_body, b->else_body);
    case INST_CALL:
    case INST_FUNCTION_ADDRESS:
        if (a->callee && b->callee)
            return function_equals(a->callee, b->callee);
        return !a->callee && !b->callee && strcmp(a->c_function, b->c_function) == 0;
    default: return true;
    }
}

static bool are_insts_equal(const Inst *a, const Inst *b) {
    if (a->id != b->id || a->kind != b->kind || !type_equals(a->type, b->type) || a->operand_count != b->operand_count)
        return false;
    for (int i = 0; i < a->operand_count; i++)
        if (a->operands[i]->id != b->operands[i]->id)
            return false;
    return get_immediate(a) == get_immediate(b) && are_attributes_equal(a, b);
}

static bool are_blocks_equal(const Block *a, const Block *b) {
    if (!a || !b)
        return a == b;
    if (a->insts.count != b->insts.count)
        return false;
    for (int i = 0; i < a->insts.count; i++)
        if (!are_insts_equal(a->insts.items[i], b->insts.items[i]))
            return false;
    return true;
}

bool function_equals(const Function *a, const Function *b) {
    return a == b || (a->target == b->target && a->thread_count == b->thread_count &&
                      type_equals(a->result, b->result) && are_blocks_equal(&a->body, &b->body));
}

static void mix_hash(uint64_t *hash, uint64_t value) {
    *hash = (*hash ^ value) * UINT64_C(0x9E3779B97F4A7C15);
    *hash ^= *hash >> 32;
}

static void hash_inst(const Inst *inst, void *hash) {
    mix_hash(hash, (uint64_t)inst->kind << 32 | inst->type.dtype << 16 | inst->type.lanes);
    mix_hash(hash, get_immediate(inst));
    for (int i = 0; i < inst->operand_count; i++)
        mix_hash(hash, inst->operands[i]->id);
}

uint64_t function_hash(const Function *function) {
    uint64_t hash = 0;
    block_walk(&function->body, hash_inst, &hash);
    return hash;
}
