// Lowering a kernel for a CPU. kernel.c finds a task's tiles, nest.c emits a nest's loops, statement.c its statements
// for one register block, and access.c their loads and stores.
#pragma once

#include "passes/cpu/schedule.h"
#include "passes/lower/lower.h"

// Whether a load of `nest` may read memory that a store to `target` overwrites.
bool nest_reads_target_memory(const Nest *nest, const Tensor *target);
void lower_cpu_nest(KernelLowering *k, const Nest *nest);
// Emits `size`, and returns a symbol for its value, which is in [min, max] wherever it is used.
Size bind_size(KernelLowering *k, Size size, int64_t min, int64_t max);

// ---- statement.c

// The maximum steps of a sum in one accumulator, or 0 for no limit. A longer sum is split into blocks of
// `*block_steps`.
int64_t get_accumulation_limit(const NestLowering *n, int64_t *block_steps);
void begin_reductions(NestLowering *n, bool has_wide_accumulators);
void flush_reductions(NestLowering *n);
void end_reductions(NestLowering *n);
void emit_body(NestLowering *n);

// ---- stack.c

bool try_emit_stack(NestLowering *n); // false if the nest needs the general emit_body()

// ---- dot.c

void emit_dot_steps(NestLowering *n); // and caches their values

// ---- access.c

typedef struct PendingStore {
    const Statement *statement;
    UnrollPosition position;
    Inst *value;
} PendingStore;

Inst *emit_lane_mask(NestLowering *n, int vector); // NULL if every lane is active
Inst *lower_load(NestLowering *n, const Expr *load, UnrollPosition position);
Inst *load_target(NestLowering *n, const Statement *statement, UnrollPosition position);
void store_target(NestLowering *n, const Statement *statement, UnrollPosition position, Inst *value);
void store_block(NestLowering *n, const PendingStore *stores, int count); // nontemporal where possible

// ---- prefetch.c

void prefetch_block(NestLowering *n);
void prefetch_epilogue(NestLowering *n); // before the block's reduction loops

// ---- prefetch_tiles.c

typedef struct PrefetchCursor PrefetchCursor;
PrefetchCursor *create_prefetch_cursors(const NestLowering *n);                // before the nest's loops
void advance_prefetch_cursors(NestLowering *n, const PrefetchCursor *cursors); // in each register block

// ---- shuffle.c

Inst *reverse_lanes(Builder *b, Inst *vector);
Inst *insert_lane(Builder *b, Inst *vector, int lane, Inst *scalar);
// Transposes a square matrix in place: there are as many `rows` as lanes, at most 16.
void transpose_rows(Builder *b, Inst **rows);
// `vectors` are `factor` vectors, of two lanes or more, that hold consecutive groups of `factor` (2, 3 or 4) elements.
// deinterleave_vectors() returns element `index` of each group; interleave_vectors() builds the groups in place.
Inst *deinterleave_vectors(Builder *b, Inst *const *vectors, int factor, int index);
void interleave_vectors(Builder *b, Inst **vectors, int factor);

// ---- registers.c

// Returns `function`, which runs one loop, or a copy that keeps small tensors in registers.
Function *promote_to_registers(Compiler *c, Function *function);
