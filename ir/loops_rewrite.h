// Rewriting a function of the loop IR, by copying it to a new one.
#pragma once

#include "ir/loops.h"

typedef struct Rewriter {
    Builder b;
    Inst **values; // by the id of a source instruction: its value in the new function
    // Returns false to have `inst` copied. Otherwise it has emitted any replacement, and set its entry in `values`.
    bool (*rewrite)(struct Rewriter *rewriter, const Inst *inst);
} Rewriter;

Rewriter rewriter_new(Compiler *c, const Function *source, bool (*rewrite)(Rewriter *, const Inst *));
void rewrite_block(Rewriter *rewriter, const Block *block);
Inst *rewriter_get_operand(const Rewriter *rewriter, const Inst *inst, int index); // NULL if `inst` has no such operand
Inst *rewriter_copy_inst(Rewriter *rewriter, const Inst *inst);
Inst *rewriter_begin_loop(Rewriter *rewriter, const Inst *loop); // a copy with an empty body
