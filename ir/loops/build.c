// The function builder: instruction placement, and hoisting and deduplication of pure instructions.
#include "ir/loops.h"

#include <string.h>

enum { MAX_PURE_OPERANDS = 3 };

Builder builder_new(Compiler *c, const char *name, const Target *target, Type result) {
    Function *function = NEW(c, Function);
    *function = (Function){.name = name, .target = target, .result = result};
    return (Builder){.compiler = c, .function = function, .block = &function->body};
}

// Creates an instruction that belongs to `block`, but is not yet in its list.
static Inst *create_inst(Builder *b, Block *block, Inst model) {
    Inst *inst = CLONE(b->compiler, model);
    inst->id = b->function->inst_count++;
    inst->block = block;
    inst->span = b->span;
    if (model.operand_count)
        inst->operands = duplicate(b->compiler, model.operands, model.operand_count, sizeof(Inst *));
    return inst;
}

static Inst *append_to(Builder *b, Block *block, Inst model) {
    Inst *inst = create_inst(b, block, model);
    APPEND(b->compiler, block->insts, inst);
    return inst;
}

static Inst *append_inst(Builder *b, InstKind kind, Type type, int count, Inst **operands) {
    return append_to(b, b->block, (Inst){.kind = kind, .type = type, .operand_count = count, .operands = operands});
}

// Deduplicates and hoists a pure instruction. `immediate` distinguishes those of equal kind, type and operands.
static Inst *intern_inst(Builder *b, Inst model, int64_t immediate) {
    int64_t key[3 + MAX_PURE_OPERANDS] = {model.kind << 8 | model.type.dtype, model.type.lanes, immediate};
    Block *hoist_block = &b->function->body;
    for (int i = 0; i < model.operand_count; i++) {
        key[3 + i] = model.operands[i]->id;
        if (model.operands[i]->block->depth > hoist_block->depth)
            hoist_block = model.operands[i]->block;
    }
    size_t key_size = (3 + model.operand_count) * sizeof *key;
    Inst *inst = map_get(&b->interned, key, key_size);
    if (!inst) {
        inst = append_to(b, hoist_block, model);
        map_put(b->compiler, &b->interned, key, key_size, inst);
    }
    return inst;
}

// ---- Leaves

Inst *emit_parameter(Builder *b, Type type) {
    Function *function = b->function;
    Inst model = {.kind = INST_PARAMETER, .type = type, .parameter = function->parameters.count};
    APPEND(b->compiler, function->parameters, append_to(b, &function->body, model));
    return LAST(function->parameters);
}

Inst *emit_constant(Builder *b, Type type, Scalar value) {
    if (type.dtype != DTYPE_POINTER)
        value = scalar_round(type.dtype, value);
    return intern_inst(b, (Inst){.kind = INST_CONSTANT, .type = type, .constant = value}, value.i);
}

Inst *emit_int(Builder *b, Type type, int64_t value) {
    return emit_constant(b, type, type.dtype == DTYPE_POINTER ? (Scalar){value} : scalar_from_int(type.dtype, value));
}

Inst *emit_float(Builder *b, Type type, double value) {
    return emit_constant(b, type, scalar_from_float(type.dtype, value));
}

Inst *emit_i64(Builder *b, int64_t value) {
    return emit_int(b, TYPE_I64, value);
}

Inst *emit_iota(Builder *b, Type type) {
    return type.lanes == 1 ? emit_int(b, type, 0) : intern_inst(b, (Inst){.kind = INST_IOTA, .type = type}, 0);
}

Inst *emit_data(Builder *b, const void *bytes, int64_t byte_count) {
    int64_t key[] = {INST_DATA << 8, byte_count, (intptr_t)bytes};
    Inst *inst = MAP_GET(&b->interned, key);
    if (!inst) {
        Inst model = {.kind = INST_DATA, .type = TYPE_POINTER, .bytes = bytes, .byte_count = byte_count};
        inst = append_to(b, &b->function->body, model);
        MAP_PUT(b->compiler, &b->interned, key, inst);
    }
    return inst;
}

// ---- Arithmetic

static bool is_commutative(Op op) {
    return op_has_trait(op, TRAIT_COMMUTATIVE);
}

Inst *emit_op(Builder *b, Op op, DType result_type, Inst *const *operands) {
    int count = op_info[op].operand_count;
    Type type = {result_type, 1};
    for (int i = 0; i < count; i++)
        type.lanes = MAX(type.lanes, operands[i]->type.lanes);
    Inst *inputs[MAX_PURE_OPERANDS] = {operands[0]};
    for (int i = 0; i < count; i++)
        inputs[i] = emit_broadcast(b, operands[i], type.lanes);
    // A constant goes second, which is where folding and the back ends look for one.
    if (count > 1 && is_commutative(op) && inputs[0]->kind == INST_CONSTANT) {
        Inst *constant = inputs[0];
        inputs[0] = inputs[1];
        inputs[1] = constant;
    }
    Inst *folded = fold_op(b, op, type, inputs);
    if (folded)
        return folded;
    return intern_inst(
        b, (Inst){.kind = INST_SCALAR_OP, .type = type, .operand_count = count, .operands = inputs, .op = op}, op);
}

Inst *emit_unary(Builder *b, Op op, Inst *x) {
    return emit_op(b, op, x->type.dtype, &x);
}

Inst *emit_binary(Builder *b, Op op, Inst *x, Inst *y) {
    return emit_op(b, op, op_is_comparison(op) ? DTYPE_BOOL : x->type.dtype, (Inst *[]){x, y});
}

Inst *emit_fma(Builder *b, Inst *x, Inst *y, Inst *z) {
    return emit_op(b, OP_FMA, x->type.dtype, (Inst *[]){x, y, z});
}

Inst *emit_select(Builder *b, Inst *condition, Inst *x, Inst *y) {
    return emit_op(b, OP_SELECT, x->type.dtype, (Inst *[]){condition, x, y});
}

Inst *emit_cast(Builder *b, Inst *x, DType dtype) {
    return emit_op(b, OP_CAST, dtype, &x);
}

Inst *emit_bitcast(Builder *b, Inst *x, DType dtype) {
    return emit_op(b, OP_BITCAST, dtype, &x);
}

Inst *emit_quotient(Builder *b, Inst *x, Inst *y) {
    Type type = {x->type.dtype, MAX(x->type.lanes, y->type.lanes)};
    if (y->kind == INST_CONSTANT && __builtin_popcountll(y->constant.i) == 1)
        return emit_binary(b, OP_LSHR, x, emit_int(b, type, __builtin_ctzll(y->constant.i)));
    if (x->kind == INST_CONSTANT && y->kind == INST_CONSTANT && x->constant.i >= 0 && y->constant.i > 0)
        return emit_int(b, type, x->constant.i / y->constant.i);
    Inst *operands[] = {emit_broadcast(b, x, type.lanes), emit_broadcast(b, y, type.lanes)};
    return intern_inst(b, (Inst){.kind = INST_QUOTIENT, .type = type, .operand_count = 2, .operands = operands}, 0);
}

// ---- Lanes

// Returns the unique copy of `mask`, so that shuffle masks can be compared by address.
static const int *intern_shuffle_mask(Builder *b, const int *mask, int lanes) {
    int key[1 + MAX_LANES] = {-1}; // no instruction's key starts with -1
    VERIFY(b->compiler, lanes <= MAX_LANES);
    memcpy(key + 1, mask, lanes * sizeof *mask);
    size_t key_size = (1 + lanes) * sizeof *key;
    const int *interned = map_get(&b->interned, key, key_size);
    if (!interned) {
        interned = duplicate(b->compiler, mask, lanes, sizeof *mask);
        map_put(b->compiler, &b->interned, key, key_size, interned);
    }
    return interned;
}

// Returns a simpler form of a shuffle whose only source is `x`, or NULL.
static Inst *fold_shuffle(Builder *b, Inst *x, int lanes, const int *mask) {
    bool is_identity = lanes == x->type.lanes;
    for (int lane = 0; lane < lanes; lane++)
        is_identity &= mask[lane] == lane;
    Type type = {x->type.dtype, lanes};
    if (is_identity)
        return x;
    if (x->kind == INST_CONSTANT)
        return emit_constant(b, type, x->constant);
    if (x->kind == INST_IOTA && lanes == 1)
        return emit_int(b, type, mask[0]);
    if (x->kind != INST_SHUFFLE)
        return NULL;
    int composed[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        composed[lane] = x->shuffle_mask[mask[lane]];
    return emit_shuffle(b, x->operands[0], x->operands[1], lanes, composed);
}

Inst *emit_shuffle(Builder *b, Inst *x, Inst *y, int lanes, const int *shuffle_mask) {
    VERIFY(b->compiler, lanes <= MAX_LANES);
    int y_lane_count = 0;
    for (int lane = 0; lane < lanes; lane++)
        y_lane_count += shuffle_mask[lane] >= x->type.lanes;
    int rebased[MAX_LANES] = {0};
    if (y_lane_count == 0 || y_lane_count == lanes || x == y) {
        for (int lane = 0; lane < lanes; lane++)
            rebased[lane] = shuffle_mask[lane] - (shuffle_mask[lane] >= x->type.lanes ? x->type.lanes : 0);
        x = y = y_lane_count ? y : x;
        shuffle_mask = rebased;
        Inst *folded = fold_shuffle(b, x, lanes, shuffle_mask);
        if (folded)
            return folded;
    }
    Inst model = {.kind = INST_SHUFFLE, .type = {x->type.dtype, lanes}, .operand_count = 2};
    model.operands = (Inst *[]){x, y};
    model.shuffle_mask = intern_shuffle_mask(b, shuffle_mask, lanes);
    return intern_inst(b, model, (intptr_t)model.shuffle_mask);
}

Inst *emit_broadcast(Builder *b, Inst *x, int lanes) {
    static const int FIRST_LANE[MAX_LANES];
    if (x->type.lanes == lanes)
        return x;
    VERIFY(b->compiler, x->type.lanes == 1);
    return emit_shuffle(b, x, x, lanes, FIRST_LANE);
}

Inst *emit_lane(Builder *b, Inst *x, int lane) {
    return x->type.lanes == 1 ? x : emit_shuffle(b, x, x, 1, &lane);
}

Inst *get_uniform_scalar(Inst *x) {
    bool is_broadcast = x->kind == INST_SHUFFLE && x->operands[0] == x->operands[1] && x->operands[0]->type.lanes == 1;
    return is_broadcast ? x->operands[0] : x->type.lanes == 1 ? x : NULL;
}

Inst *extract_lanes(Builder *b, Inst *vector, int first, int count) {
    int mask[MAX_LANES];
    for (int i = 0; i < count; i++)
        mask[i] = first + i;
    return emit_shuffle(b, vector, vector, count, mask);
}

Inst *emit_any(Builder *b, Inst *mask) {
    if (mask->kind == INST_CONSTANT || get_uniform_scalar(mask))
        return emit_lane(b, mask, 0);
    return intern_inst(b, (Inst){.kind = INST_ANY, .type = {DTYPE_BOOL, 1}, .operand_count = 1, .operands = &mask}, 0);
}

// ---- Memory

Inst *emit_address(Builder *b, Inst *pointer, Inst *offset, int element_bytes) {
    if (offset->kind == INST_CONSTANT && offset->constant.i == 0)
        return pointer;
    if (inst_is_op(offset, OP_ADD)) {
        // Adds the loop-invariant term first, to hoist it, and a constant last, as a free displacement.
        Inst *x = offset->operands[0], *y = offset->operands[1];
        bool swap = y->kind != INST_CONSTANT && y->block->depth < x->block->depth;
        if (y->kind == INST_CONSTANT || x->block->depth != y->block->depth)
            return emit_address(b, emit_address(b, pointer, swap ? y : x, element_bytes), swap ? x : y, element_bytes);
    }
    Inst model = {.kind = INST_ADDRESS, .type = TYPE_POINTER, .operand_count = 2, .element_bytes = element_bytes};
    model.operands = (Inst *[]){pointer, offset};
    return intern_inst(b, model, element_bytes);
}

static bool is_constant_mask(const Inst *mask, bool value) {
    return mask && mask->kind == INST_CONSTANT && mask->constant.i == value;
}

// Appends an access whose last operand is its mask. Drops an all-true mask, and an access with an all-false one.
static Inst *append_access(Builder *b, InstKind kind, Type type, int count, Inst **operands) {
    Inst *mask = operands[count - 1];
    if (is_constant_mask(mask, false))
        return type.lanes ? emit_int(b, type, 0) : NULL;
    return append_inst(b, kind, type, count - (!mask || is_constant_mask(mask, true)), operands);
}

Inst *emit_load(Builder *b, Type type, Inst *pointer, Inst *mask) {
    return append_access(b, INST_LOAD, type, 2, (Inst *[]){pointer, mask});
}

Inst *emit_gather(Builder *b, DType dtype, Inst *pointer, Inst *offsets, Inst *mask) {
    Type type = {dtype, offsets->type.lanes};
    if (type.lanes == 1)
        return emit_load(b, type, emit_address(b, pointer, emit_cast(b, offsets, DTYPE_I64), dtype_bytes(dtype)), mask);
    return append_access(b, INST_GATHER, type, 3, (Inst *[]){pointer, offsets, mask});
}

void emit_store(Builder *b, Inst *pointer, Inst *value, Inst *mask) {
    append_access(b, INST_STORE, TYPE_VOID, 3, (Inst *[]){pointer, value, mask});
}

void emit_nontemporal_store(Builder *b, Inst *pointer, Inst *value) {
    append_inst(b, INST_NONTEMPORAL_STORE, TYPE_VOID, 2, (Inst *[]){pointer, value});
}

void emit_async_copy(Builder *b, Inst *destination, Inst *source, Inst *mask) {
    append_inst(b, INST_ASYNC_COPY, TYPE_VOID, 3, (Inst *[]){destination, source, mask});
}

void emit_fence(Builder *b) {
    append_inst(b, INST_FENCE, TYPE_VOID, 0, NULL);
}

void emit_scheduling_barrier(Builder *b) {
    append_inst(b, INST_SCHEDULING_BARRIER, TYPE_VOID, 0, NULL);
}

void emit_prefetch(Builder *b, Inst *pointer) {
    append_inst(b, INST_PREFETCH, TYPE_VOID, 1, &pointer);
}

void emit_l2_prefetch(Builder *b, Inst *pointer) {
    append_inst(b, INST_PREFETCH, TYPE_VOID, 2, (Inst *[]){pointer, emit_i64(b, 2)});
}

Inst *emit_stack(Builder *b, int64_t byte_count) {
    return append_to(b, b->block, (Inst){.kind = INST_STACK, .type = TYPE_POINTER, .byte_count = byte_count});
}

Inst *emit_variable(Builder *b, Inst *initial) {
    return append_inst(b, INST_VARIABLE, initial->type, 1, &initial);
}

Inst *emit_get(Builder *b, Inst *variable) {
    return append_inst(b, INST_GET, variable->type, 1, &variable);
}

void emit_set(Builder *b, Inst *variable, Inst *value) {
    append_inst(b, INST_SET, TYPE_VOID, 2, (Inst *[]){variable, emit_broadcast(b, value, variable->type.lanes)});
}

// ---- Control

Inst *emit_call(Builder *b, Function *function, int count, Inst *const *arguments) {
    Inst *call = append_inst(b, INST_CALL, function->result, count, (Inst **)arguments);
    call->callee = function;
    return call;
}

Inst *emit_call_c(Builder *b, const char *function, Type result, int count, Inst *const *arguments) {
    Inst *call = append_inst(b, INST_CALL, result, count, (Inst **)arguments);
    call->c_function = format(b->compiler, "%s", function);
    return call;
}

Inst *emit_function_address(Builder *b, Function *function) {
    return append_to(b, b->block, (Inst){.kind = INST_FUNCTION_ADDRESS, .type = TYPE_POINTER, .callee = function});
}

Inst *emit_like(Builder *b, const Inst *model, Inst *const *operands) {
    Inst copy = *model;
    copy.operands = (Inst **)operands;
    return append_to(b, b->block, copy);
}

void emit_return(Builder *b, Inst *value) {
    append_inst(b, INST_RETURN, TYPE_VOID, value != NULL, &value);
}

static Block *open_block(Builder *b) {
    Block *block = NEW(b->compiler, Block);
    *block = (Block){.parent = b->block, .depth = b->block->depth + 1};
    return b->block = block;
}

static void close_block(Builder *b, Inst *owner) {
    VERIFY(b->compiler, b->block == (owner->else_body ? owner->else_body : owner->body));
    b->block = b->block->parent;
    APPEND(b->compiler, b->block->insts, owner);
}

// A loop's `block` is its own body, since that is where its counter can be used.
static Inst *open_loop(Builder *b, int count, Inst **operands) {
    Block *body = open_block(b);
    return create_inst(
        b, body,
        (Inst){
            .kind = INST_LOOP, .type = operands[0]->type, .operand_count = count, .operands = operands, .body = body});
}

Inst *begin_loop(Builder *b, Inst *start, Inst *end, Inst *step) {
    return open_loop(b, 3, (Inst *[]){start, end, step});
}

Inst *begin_conditional_loop(Builder *b, Inst *end, Inst *condition) {
    return open_loop(b, 4, (Inst *[]){emit_i64(b, 0), end, emit_i64(b, 1), condition});
}

void end_loop(Builder *b, Inst *loop) {
    close_block(b, loop);
}

Inst *begin_if(Builder *b, Inst *condition) {
    Inst *branch = create_inst(b, b->block, (Inst){.kind = INST_IF, .operand_count = 1, .operands = &condition});
    branch->body = open_block(b);
    return branch;
}

void begin_else(Builder *b, Inst *branch) {
    VERIFY(b->compiler, b->block == branch->body);
    b->block = b->block->parent;
    branch->else_body = open_block(b);
}

void end_if(Builder *b, Inst *branch) {
    close_block(b, branch);
}
