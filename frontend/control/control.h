// Run-time loops and branches: tracing a body into a region, and turning what it changes into the region's variables.
#pragma once

#include "frontend/control/value_tree.h"

// ---- branch.c

typedef void ArmFunction(Evaluator *e, void *context, bool is_then);
// Runs the arm that `condition` selects, or traces both if that is known only at run time.
void run_branches(Evaluator *e, Value condition, ArmFunction *run_arm, void *context);

// ---- loop.c

// Returns whether there is another iteration.
typedef Value BodyFunction(Evaluator *e, void *context, Size index);
typedef struct RuntimeLoop {
    Size trip_count; // or NULL
    Value condition; // whether there is a first iteration
    BodyFunction *run_body;
    void *context;
    // After a failure: the first iteration may remove its cause, by assigning a variable or giving it another type.
    bool needs_peeling;
} RuntimeLoop;
// A failure leaves everything as it was.
Failure try_run_loop(Evaluator *e, RuntimeLoop *loop);

// ---- body.c

// The state of the evaluator at the start of a body.
typedef struct Body {
    TapeLoop *loop;
    WriteLog *log;
    bool is_recording;
    Value operation_hook;
    int view_count;
} Body;

// `region` has just been begun. Call round_for_user() before that.
Body begin_body(Evaluator *e, Region *region);
void finish_body(Evaluator *e, const Body *body); // checks that it can be carried out of its region
void end_body(Evaluator *e, const Body *body);    // leaves its region, and undoes its writes

// Whether `run` has checks, prints or writes, or fails. Nothing that it does lasts.
bool would_have_effects(Evaluator *e, void (*run)(Evaluator *e, void *argument), void *argument);

// ---- lists.c. See `_RuntimeList` in the prelude.

typedef enum { GROWTH_NONE, GROWTH_BACK, GROWTH_FRONT } Growth;

// What a body adds to one end of a list.
typedef struct Appended {
    Sequence *list;
    Growth side;
    Value segment;
    ValueTree *rows, *mask, *shapes; // as the segment has them, or NULL
    TensorImplList sources;
} Appended;

Growth get_growth(LoggedWrite write); // NONE unless it only adds items to one end of a list
void insert_segment(Evaluator *e, Sequence *list, Value segment, Growth side);
Value call_on_items(Evaluator *e, const char *function, const Sequence *list);          // a function of the prelude
Appended capture_appended(Evaluator *e, Sequence *list, ValueList before, Growth side); // at the end of the body
void commit_appended(Evaluator *e, Appended appended, TapeLoop *loop);                  // once the loop is closed

// ---- exits.c: `break`, `continue` and `return` that happen only on some run-time paths

// After FLOW_DYNAMIC, the entries of a frame's Exits say what has happened.
typedef struct Exits {
    Entry is_active;  // none of the three has run
    Entry is_looping; // neither `break` nor `return` has
    Entry is_running; // `return` hasn't
    Entry result;
} Exits;

Exits *get_exits(Evaluator *e);            // call it before the first region of a statement
void record_flow(Evaluator *e, Flow flow); // makes the entries describe `flow`
Flow get_recorded_flow(Evaluator *e);
// Runs `block` where `condition` holds. Elsewhere the exits stay as they are.
Flow execute_block_if(Evaluator *e, Value condition, StmtList block);
Flow execute_runtime_if(Evaluator *e, const Stmt *stmt, Value condition);

// ---- loop_statement.c

// A `for` or a `while` in progress.
typedef struct LoopStatement {
    const Stmt *stmt;
    Cursor cursor;
    Value is_looping;  // True unless an earlier iteration may have left the loop
    int first_node_id; // of the last iteration, or -1
    bool is_unrolled;  // it has been found that it can't be a run-time loop
} LoopStatement;

// Runs the remaining iterations and the `else` block as a run-time loop if it must or should, and then returns true.
bool try_finish_for(Evaluator *e, LoopStatement *loop, Flow *flow);
Flow finish_while(Evaluator *e, LoopStatement *loop, Value condition);
Value evaluate_while_condition(Evaluator *e, const LoopStatement *loop);
// One unrolled iteration, which may not run. Updates `is_looping`.
void execute_conditional_iteration(Evaluator *e, LoopStatement *loop, Value item);
Flow finish_loop(Evaluator *e, const LoopStatement *loop); // after the exits have been recorded
