// The dependence graph of the stages while order_stages() builds it.
#pragma once

#include "ir/tile.h"

typedef struct DependenceBuilder {
    Program *program;
    Compiler *compiler;
    Map size_writers;  // a computed size's symbol, to the stage that computes it
    StageList checks;  // the stages of all check conditions
    LIST(int) visited; // by stage id: the last `visit_epoch` that reached it, or INT_MAX to skip it
    int visit_epoch;
    int first_visited_id; // any_depends_on() skips the stages with lower ids
    StageList worklist;
} DependenceBuilder;

// Whether the stage of a check tests only computed sizes.
static inline bool is_size_check(const Stage *check_stage) {
    return check_stage->loads.count == 0 && !check_stage->call;
}

// ---- order.c

void add_dependence(DependenceBuilder *builder, Stage *stage, DependenceKind kind, Stage *on, const Expr *load);
// Makes `stage` depend on each computed size that `user` mentions.
void depend_on_computed_sizes(DependenceBuilder *builder, Stage *stage, const Stage *user);
// Whether any of `stages`, other than `target` itself, depends transitively on `target`.
bool any_depends_on(DependenceBuilder *builder, StageList stages, const Stage *target);
// Adds to the program a map that evaluates `body` over `domain`, with its dependences.
Stage *add_map_stage(DependenceBuilder *builder, const Shape *domain, const Expr *body, Span span);
Stage *add_tensor_copy(DependenceBuilder *builder, Tensor *source, Span span);

// ---- in_place.c

// Returns `domain` with an extent of 1 along each axis that is not in `axes`.
Shape narrow_domain(const Program *program, const Shape *domain, Axes axes);
// Adds a stage that evaluates `expr` along `axes` of the domain of `user`, and returns a load of its result.
const Expr *hoist_expr(DependenceBuilder *builder, const Stage *user, const Expr *expr, Axes axes);
// Orders each in-place stage after the readers of its base. Requires stage ids in topological order. If it adds stages,
// the dependences must be built again.
void order_in_place_writes(DependenceBuilder *builder);

// ---- undo_log.c

// Makes each in-place write to a parameter wait for the checks, or keep an undo log. It too may add stages.
void protect_parameters(DependenceBuilder *builder);
// In a loop's body, orders the stages of each LoopUndoLog.
void order_loop_undo_logs(DependenceBuilder *builder);
