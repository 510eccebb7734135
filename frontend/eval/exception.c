// Exceptions, which exist only while compiling, and poison: values whose errors are deferred until they are read.
//
// An exception is a compile error with an object attached. An error without one, such as an operation that the language
// lacks, can't be caught: PyTorch would not have raised it, so running a handler would give another result.
#include "frontend/eval/evaluator.h"

typedef struct ProtectedCall {
    Evaluator *evaluator;
    void (*body)(Evaluator *e, void *argument);
    void *argument;
} ProtectedCall;

static void run_protected_call(Compiler *c, void *argument) {
    const ProtectedCall *protected_call = argument;
    (void)c;
    protected_call->body(protected_call->evaluator, protected_call->argument);
}

Failure catch_failure(Evaluator *e, void (*body)(Evaluator *e, void *argument), void *argument) {
    Frame *frame = e->frame;
    Scope *scope = frame ? frame->scope : NULL;
    int depth = e->depth, call_depth = e->call_depth, try_depth = e->try_depth;
    Value handled_exception = e->handled_exception;
    e->read_poison = NULL;
    Outcome outcome = compiler_protect(e->compiler, run_protected_call, &(ProtectedCall){e, body, argument});
    Failure failure = {outcome, e->exception, e->compiler->diagnostic, e->raised};
    e->raised = NULL;
    e->exception = ABSENT;
    e->compiler->diagnostic = NULL;
    e->handled_exception = handled_exception;
    e->frame = frame;
    e->depth = depth;
    e->call_depth = call_depth;
    e->try_depth = try_depth;
    if (frame)
        frame->scope = scope;
    return failure;
}

void resume_failure(Evaluator *e, Failure failure) {
    e->exception = failure.exception;
    e->raised = failure.raised;
    e->compiler->diagnostic = failure.diagnostic;
    compiler_unwind(e->compiler, failure.outcome);
}

// An operation's errors describe the library's limits as often as PyTorch's.
static bool is_catchable(const Evaluator *e) {
    return e->try_depth > 0 && !e->frame->operation;
}

void set_exception(Evaluator *e, const char *class_name) {
    if (is_catchable(e))
        e->exception = call_with(e, from_prelude(e, class_name), NULL, 0);
}

Value evaluate_exception(Evaluator *e, const Stmt *raise) {
    Value exception = raise->value ? evaluate(e, raise->value) : e->handled_exception;
    set_current_span(e, raise->span);
    if (exception.kind == VALUE_CLASS)
        exception = call_with(e, exception, NULL, 0);
    if (!is_instance(e, exception, from_prelude(e, "BaseException")))
        refuse(e, "'raise' takes an exception, not %s", exception.kind ? describe(e, exception) : "nothing");
    return exception;
}

const String *describe_exception(Evaluator *e, Value exception) {
    Value text = {VALUE_STRING, .string = to_string(e, exception)};
    const char *prefix = format(e->compiler, "%s%s", describe(e, exception), *text.string->text ? ": " : "");
    return apply_binary(e, OPERATOR_ADD, string_value(e->compiler, prefix), text).string;
}

void note_raised(Evaluator *e, const String *text) {
    if (!e->graph->region || (e->frame->is_library && !text->holes.count)) // or else it doesn't depend on the path
        return;
    Message message = to_message(e, text);
    e->raised = CLONE(e->compiler, message);
}

void execute_raise(Evaluator *e, const Stmt *stmt) {
    Value exception = evaluate_exception(e, stmt);
    const char *text = to_string(e, exception)->text;
    const String *description = describe_exception(e, exception);
    note_raised(e, description);
    e->exception = is_catchable(e) ? exception : ABSENT;
    if (e->frame->is_library && *text)
        fail(e->compiler, "%s", text);
    refuse(e, "%s", description->text);
}

Value create_poison(Evaluator *e, const char *message) {
    return create_optional(e, message, ABSENT, bool_value(false));
}

Value create_optional(Evaluator *e, const char *message, Value value, Value condition) {
    Poison poison = {message, is_false(condition) ? ABSENT : value, condition, e->generation};
    return is_true(condition) ? value : (Value){VALUE_POISON, .poison = CLONE(e->compiler, poison)};
}

Value check_not_poison(Evaluator *e, Value value) {
    const char *message = value.kind == VALUE_LIST   ? value.sequence->poison
                          : value.kind == VALUE_DICT ? value.dict->poison
                                                     : NULL;
    if (message)
        value = create_poison(e, message);
    if (value.kind != VALUE_POISON)
        return value.kind == VALUE_LIST && value.sequence->has_segments ? wrap_runtime_list(e, value) : value;
    if (!value.poison->value.kind) {
        e->read_poison = value.poison;
        fail(e->compiler, "%s", value.poison->message);
    }
    require_condition(e, to_condition(e, value.poison->condition),
                      string_value(e->compiler, value.poison->message).string);
    return check_not_poison(e, value.poison->value);
}
