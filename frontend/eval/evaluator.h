// The evaluator: it runs a program as Python would, but its tensors are nodes, so running it builds the graph.
#pragma once

#include "frontend/eval/value.h"
#include "frontend/frontend.h"

// The classes of the built-in values, which the prelude defines: X(NAME, name there)
#define BUILTIN_CLASSES(X)                                                                                             \
    X(OBJECT, "object")                                                                                                \
    X(NONE, "_NoneType")                                                                                               \
    X(BOOL, "bool")                                                                                                    \
    X(INT, "int")                                                                                                      \
    X(FLOAT, "float")                                                                                                  \
    X(COMPLEX, "complex")                                                                                              \
    X(STRING, "str")                                                                                                   \
    X(TUPLE, "tuple")                                                                                                  \
    X(LIST, "list")                                                                                                    \
    X(DICT, "dict")                                                                                                    \
    X(SLICE, "slice")                                                                                                  \
    X(RANGE, "_range")                                                                                                 \
    X(ITERATOR, "_iterator")                                                                                           \
    X(FUNCTION, "_function")                                                                                           \
    X(DTYPE, "_dtype")                                                                                                 \
    X(SHAPE, "_Size")                                                                                                  \
    X(TENSOR, "_Tensor")

typedef enum {
#define X(NAME, name) CLASS_##NAME,
    BUILTIN_CLASSES(X)
#undef X
        CLASS_COUNT
} BuiltinClass;

// A call in progress, or a file being run.
typedef struct Frame {
    struct Frame *caller;
    const Closure *function; // NULL for a file
    Scope *scope;
    Origin origin;
    bool is_library;
    struct OperationCall *operation;     // the innermost one since the last frame of the user's code, or NULL
    Value result;                        // or what a generator yields
    struct Exits *exits;                 // once it has had a run-time loop or branch
    LIST(struct Suspension) suspensions; // of a generator: the statements to enter again, innermost first
} Frame;

// A `-D NAME=VALUE`.
typedef struct Override {
    const char *name, *text;
    bool is_used;
} Override;

// A function that the main file exports.
typedef struct Export {
    const Closure *function;
    Value decorated;
    int requirement_limit; // as in a Graph
    bool unrolls_fixed_loops;
    const Graph *primal; // if not NULL, the function's own graph, and its backward pass is to be built
} Export;

// `path` is NULL for a package without an __init__ file, and `directory` is NULL for a module that is no package.
typedef struct ModuleFile {
    const char *name, *path, *directory;
} ModuleFile;

typedef struct Evaluator {
    Compiler *compiler;
    const FrontendOptions *options;
    Module *module;
    LIST(Override) overrides;
    Matcher matcher;               // of the checkpoints to bind
    Map widened;                   // the f32 copy of each f16 or bf16 tensor that has been bound to an f32 parameter
    Map identities;                // what id() has returned, by address
    Table imported;                // namespaces, by path
    const ModuleFile *late_import; // a file that an exported function needs, and the top level has not run
    Table *hints;                  // constants that the library keeps from one evaluation of the file to the next
    bool has_new_hints;            // so the file must be evaluated again
    Size top_level_seed;           // of the last torch.manual_seed() at the top level, or NULL
    int top_level_offset; // 1 if the top level then generates random numbers, which exported functions must not repeat

    Scope *builtins, *library_scope, *main_scope;
    Table builtin_modules; // those of frontend/modules that have been loaded, by name
    Map complex_overloads; // by the address of an operation's Closure or of an intrinsic's Builtin
    Object *classes[CLASS_COUNT];
    LIST(Export) exports;
    struct Heap *heap; // once the top-level statements have run
    bool is_script;    // top-level statements have made tensors
    bool needs_script; // a function was refused for depending on those
    bool is_exported;  // an exported function is running, and not the top level

    StringList errors; // of the functions that have failed, if the options ask for each

    // The function being built.
    bool checks_finite, discards_prints;
    int pending_cleanup_count; // `with` and `finally` statements in which a generator is suspended
    Graph *graph;
    Tape tape;
    struct Batch *batch; // the innermost vmap in progress, or NULL
    Node *seed;          // the random state since torch.manual_seed(), or NULL for the context's
    int draw_count, tensor_count;
    int rearrangement_count; // calls of intrinsics that are not elementwise
    LIST(struct TensorImpl *) views, unrounded;

    Value operation_hook; // called as hook(operation, arguments, keywords) in place of each operation, or ABSENT

    Value exception;           // being raised, or ABSENT if the error is none that a program may catch
    Value handled_exception;   // in an `except` block
    int try_depth;             // `try` blocks in progress
    const Poison *read_poison; // if reading it is the current error
    const Message *raised;     // if the current error is one that the user's code raises in a run-time branch

    struct WriteLog *write_log; // of the innermost run-time loop or branch, or NULL
    int generation;
    bool has_rolled_loops, unrolls_fixed_loops;

    Frame *frame;
    int call_depth, depth;
    int64_t user_frame_count; // how many frames of the user's code have been entered
    int64_t step_count;
    Entry *spare_entries;
    Scope *spare_scopes;
} Evaluator;

typedef struct Keyword {
    const char *name;
    Value value;
} Keyword;

// The arguments of a call.
typedef struct Actuals {
    ValueList positional;
    LIST(Keyword) keywords;
} Actuals;

// A function written in C. It takes no keywords.
typedef struct Builtin {
    const char *name;
    Value (*run)(Evaluator *e, const struct Builtin *builtin, const Value *arguments, int count);
    int least, most; // arguments
    int variant;     // for those that share a `run`
} Builtin;

enum { ANY_NUMBER = INT32_MAX };
#define BUILTIN(name)                                                                                                  \
    static Value name(__attribute__((unused)) Evaluator *e, __attribute__((unused)) const Builtin *builtin,            \
                      __attribute__((unused)) const Value *arguments, __attribute__((unused)) int count)

// Each ends with an entry that has no name.
extern const Builtin python_builtins[], object_builtins[], introspection_builtins[], iterator_builtins[],
    string_builtins[], tensor_builtins[], view_builtins[], gradient_builtins[], control_builtins[], purity_builtins[],
    vmap_builtins[], complex_builtins[];

// ---- errors.c

// Refuses the program. Inside the library, the message also names the operation that the user called.
_Noreturn void refuse(Evaluator *e, const char *message, ...) PRINTF_LIKE(2);
const char *current_operation(const Evaluator *e); // NULL outside the library
static inline void set_current_span(Evaluator *e, Span span) {
    e->frame->origin.span = span;
}
// Brackets anything recursive, and counts toward the limit on work.
void enter_recursion(Evaluator *e);
static inline void leave_recursion(Evaluator *e) {
    e->depth--;
}
void count_steps(Evaluator *e, int64_t steps);

// For what the top-level statements made that is neither a constant nor state.
_Noreturn void refuse_foreign(Evaluator *e);
void check_changeable(Evaluator *e, bool is_global, const char *what);

// Finds the candidate that is spelled most like a word.
typedef struct Suggestion {
    const char *word, *best;
    int distance;
} Suggestion;
void suggestion_consider(Suggestion *suggestion, const char *candidate);
void suggestion_consider_table(Suggestion *suggestion, const Table *table);
const char *suggestion_text(Evaluator *e, const Suggestion *suggestion); // "; did you mean 'x'?", or ""
// Refuses a dotted name that the prelude lists as lacking, with the alternative that it gives.
void refuse_if_lacking(Evaluator *e, const char *name);
// The message for a dotted name that the language lacks: with that alternative, or else with `suggestion`.
const char *describe_unsupported(Evaluator *e, const char *name, const Suggestion *suggestion);

// ---- exception.c

// A failure that compiler_unwind() can resume.
typedef struct Failure {
    Outcome outcome; // OUTCOME_OK if there was none
    Value exception; // as in the Evaluator
    const char *diagnostic;
    const Message *raised;
} Failure;

// Runs `body`. If it fails, restores the evaluator's stack and returns the failure.
Failure catch_failure(Evaluator *e, void (*body)(Evaluator *e, void *argument), void *argument);
_Noreturn void resume_failure(Evaluator *e, Failure failure);
// Makes the next error an instance of the prelude's class of that name, which a `try` can catch, as in Python.
void set_exception(Evaluator *e, const char *class_name);
_Noreturn void execute_raise(Evaluator *e, const Stmt *stmt);
Value create_poison(Evaluator *e, const char *message);
Value create_optional(Evaluator *e, const char *message, Value value, Value condition);
Value check_not_poison(Evaluator *e, Value value); // returns what the program reads for `value`
Value evaluate_exception(Evaluator *e, const Stmt *raise);
const String *describe_exception(Evaluator *e, Value exception);
// Call it before reporting an exception or a failed assertion, which in a run-time branch is a run-time error.
void note_raised(Evaluator *e, const String *text);

// ---- scope.c

Scope *scope_for_file(Evaluator *e, Scope *parent); // with no parent, the built-in scope
Scope *scope_open(Evaluator *e, Scope *parent);
void scope_close(Evaluator *e, Scope *scope);
Scope *scope_capture(Scope *scope); // the closure for a function defined in it
Scope *scope_copy(Evaluator *e, const Scope *scope);
void scope_set(Evaluator *e, Scope *scope, const char *name, Value value);
Value scope_get(const Scope *scope, const char *name);
Value look_up(Evaluator *e, const char *name); // in the current scope, or refuses
void declare_outer(Evaluator *e, const char *name, bool is_global);

// ---- expression.c, statement.c, definition.c

Value evaluate(Evaluator *e, const AstExpr *expr);
Value evaluate_in(Evaluator *e, Scope *scope, const AstExpr *expr);

// Python's bool() of `expr`, which is evaluated only where `guard` holds; False elsewhere.
Value evaluate_guarded_condition(Evaluator *e, Value guard, const AstExpr *expr);
Value evaluate_as_condition(Evaluator *e, const AstExpr *expr);

// FLOW_DYNAMIC is one of the first four, which is known only at run time: see control/control.h.
typedef enum { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE, FLOW_RETURN, FLOW_YIELD, FLOW_DYNAMIC } Flow;
Flow execute_block(Evaluator *e, StmtList block);
void execute_function_body(Evaluator *e, StmtList body); // sets the frame's result
Flow execute_statement(Evaluator *e, const Stmt *stmt);
Flow execute_compound(Evaluator *e, const Stmt *stmt); // control_flow.c; also a `yield`
void execute_file(Evaluator *e, StmtList program, Scope *scope, bool is_library);
void assign(Evaluator *e, const AstExpr *target, Value value);
void assign_name(Evaluator *e, const char *name, Value value);

Value make_function(Evaluator *e, const Definition *definition);
void execute_definition(Evaluator *e, const Stmt *stmt);
// type(name, bases, attributes)
Value create_class(Evaluator *e, const char *name, ValueList base_values, Value attributes);

// ---- introspection.c

Value call_operation_hook(Evaluator *e, Value operation, Actuals arguments);

// ---- call.c

void enter_frame(Evaluator *e, Frame *frame);
void leave_frame(Evaluator *e);
Value call(Evaluator *e, Value callee, Actuals arguments);
Value call_with(Evaluator *e, Value callee, const Value *arguments, int count);
#define CALL(e, callee, ...)                                                                                           \
    call_with(e, callee, (Value[]){__VA_ARGS__}, (int)(sizeof((Value[]){__VA_ARGS__}) / sizeof(Value)))
static inline Value from_prelude(const Evaluator *e, const char *name) {
    return table_get(&e->builtins->names, name);
}

// ---- attribute.c

Value object_value(Evaluator *e, ValueKind kind, Object object);
Object *class_of(const Evaluator *e, Value value);
const char *describe(Evaluator *e, Value value); // its type, for messages: "f32[B, 3]", "int", "list"
// A special method of the value's class, not bound to it.
Value special_method(const Evaluator *e, Value value, const char *name);
Value find_attribute(Evaluator *e, Value owner, const char *name); // ABSENT if there is none
Value get_attribute(Evaluator *e, Value owner, const char *name);
// Python's private names: `__x` inside class C is `_C__x`. If `class` is NULL, it is the enclosing class, if any.
const char *mangle_name(Evaluator *e, const Object *class, const char *name);
void set_attribute(Evaluator *e, Value owner, const char *name, Value value);   // ABSENT deletes
void store_attribute(Evaluator *e, Value owner, const char *name, Value value); // without __setattr__ or __delattr__
Object *get_attribute_holder(Evaluator *e, Value owner);  // NULL if the value can have no attributes of its own
bool is_instance(Evaluator *e, Value value, Value class); // the class may be a tuple of classes

// ---- operator.c

Value apply_unary(Evaluator *e, Operator op, Value operand);
Value apply_binary(Evaluator *e, Operator op, Value left, Value right);
Value apply_in_place(Evaluator *e, Operator op, Value left, Value right);
const char *operator_symbol(Operator op);

// ---- iterator.c

// A position in a list or a tuple, which may grow meanwhile; or else an iterator.
typedef struct Cursor {
    Value source;
    int index;
} Cursor;

Cursor begin_iteration(Evaluator *e, Value iterable);
Value next_item(Evaluator *e, Cursor *cursor);   // ABSENT at the end
ValueList iterate(Evaluator *e, Value iterable); // all the items, which are not to be changed
// For a range, a tensor, or a zip or an enumeration of those: how many items remain. Otherwise NULL.
Size count_remaining_items(Evaluator *e, const Cursor *cursor);
Value peek_item(Evaluator *e, const Cursor *cursor, Size offset); // one of those items
void abandon_iteration(const Cursor *cursor);                     // after a run-time number of them have been taken

// The state of the `for` and `if` clauses of a comprehension or a generator expression.
typedef struct Comprehension {
    const AstExpr *expr;
    Scope *scope;
    Cursor *cursors; // by clause
    int level;       // the clause to resume
} Comprehension;

Comprehension begin_comprehension(Evaluator *e, const AstExpr *expr);
// Assigns the variables for the next element, or returns false. The current scope must be `state->scope`.
bool advance_comprehension(Evaluator *e, Comprehension *state);
// If the first clause has a run-time length, returns all the elements as a list. Otherwise ABSENT.
Value try_collect_at_run_time(Evaluator *e, const Comprehension *state);
Value evaluate_generator(Evaluator *e, const AstExpr *expr);
Value create_generator(Evaluator *e, Frame frame); // for a call whose arguments are bound

// ---- collection.c

int64_t length_of(Evaluator *e, Value value); // of a built-in collection, or else -1
Value get_item(Evaluator *e, Value owner, Value key);
void set_item(Evaluator *e, Value owner, Value key, Value value); // ABSENT deletes
Value sequence_value(Evaluator *e, ValueKind kind, ValueList items);
Value new_dict(Evaluator *e);
Value dict_get(Evaluator *e, const Dict *dict, Value key);
Value new_slice(Evaluator *e, Value start, Value stop, Value step);

// ---- number.c

Value number_unary(Evaluator *e, Operator op, Value operand);
Value number_binary(Evaluator *e, Operator op, Value left, Value right);
Node *number_node(Evaluator *e, Value number, DType dtype); // 0-d
Value number_from_node(Node *node);                         // of a 0-d node; constant if it is
// Each refuses any other value. `what` names it in the message.
Size expect_size(Evaluator *e, Value value, const char *what);
int64_t expect_constant(Evaluator *e, Value value, const char *what);

// A float as an int, rounded by OP_FLOOR, OP_CEIL, OP_TRUNC or OP_ROUND.
Value round_to_int(Evaluator *e, Op op, Value real);
// `a - b` if that is known when compiling, or else None.
Value find_constant_difference(Evaluator *e, Value a, Value b);

// ---- float_size.c

// round_to_int() for a float that is computed from sizes and constants. NULL for any other.
Size round_to_size(Evaluator *e, Op op, Node *real);

// ---- condition.c

// Python's bool(): True or False, or else a condition or a run-time bool.
Value to_condition(Evaluator *e, Value value);
Value condition_nonnegative(Evaluator *e, Size size);
Value condition_and(Evaluator *e, Value a, Value b);
Value condition_or(Evaluator *e, Value a, Value b);
Value condition_not(Evaluator *e, Value a);
Size condition_margin(SizeList condition);                 // nonnegative exactly where it holds
bool evaluate_static_condition(Evaluator *e, Value value); // refuses what is not known when compiling
// Refuses a value that is known only at run time, and names the alternative.
_Noreturn void refuse_run_time(Evaluator *e, Value value, const char *what);
void require_condition(Evaluator *e, Value condition, const String *text); // as `assert` does
void execute_assert(Evaluator *e, const Stmt *stmt);

// ---- control/lists.c

Value wrap_runtime_list(Evaluator *e, Value list);
Value unwrap_runtime_list(const Evaluator *e, Value value); // any other value is returned as it is

// ---- string.c

Value evaluate_fstring(Evaluator *e, const AstExpr *expr);
const String *to_string(Evaluator *e, Value value); // Python's str()
const char *to_repr(Evaluator *e, Value value);
const char *expect_text(Evaluator *e, Value value, const char *what);
Message to_message(Evaluator *e, const String *string);

// ---- library.c, import.c, module.c

void load_library(Evaluator *e);
// Returns the namespace that frontend/modules defines by this name, or ABSENT. Runs its files on the first call, which
// adds to `existing` unless that is ABSENT.
Value load_builtin_module(Evaluator *e, const char *name, Value existing);
const char *run_file(Evaluator *e, const char *path, const char *name, Scope *scope); // returns its docstring
Value load_module(Evaluator *e, ModuleFile file);
void execute_import(Evaluator *e, const Stmt *stmt);
Override *find_override(const Evaluator *e, const char *name);
// The value that `-D` gives a name in place of `original`, which may be ABSENT.
Value apply_override(Evaluator *e, const char *name, Value original);
