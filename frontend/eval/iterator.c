// Iteration, one item at a time: loops, comprehensions, and Python's iterators, which are lazy and can be used once.
#include "frontend/eval/evaluator.h"

#include "frontend/control/write_log.h"

typedef enum {
    ITERATOR_CURSOR,
    ITERATOR_COUNT,
    ITERATOR_ZIP,
    ITERATOR_GENERATOR,
    ITERATOR_FUNCTION,
    ITERATOR_INDEXED
} IteratorKind;

typedef struct Iterator {
    IteratorKind kind;
    bool is_global, is_running, is_exhausted;
    bool is_abandoned; // a run-time loop has taken its items
    int generation;
    union {
        Cursor cursor;
        Value next_count;
        struct {
            Cursor *cursors;
            int count;
            bool is_strict;
        } zip;
        struct {
            Value length, get_item;
            int64_t position;
        } indexed;
        Comprehension generator;
        Frame *frame;
    };
} Iterator;

static Value new_iterator(Evaluator *e, Iterator iterator) {
    iterator.is_global = !e->is_exported;
    iterator.generation = e->generation;
    return (Value){VALUE_ITERATOR, .iterator = CLONE(e->compiler, iterator)};
}

// ---- Comprehensions

static Value evaluate_subject(Evaluator *e, Clause clause) {
    Value subject = evaluate(e, clause.subject);
    set_current_span(e, clause.subject->span);
    return subject;
}

Comprehension begin_comprehension(Evaluator *e, const AstExpr *expr) {
    Comprehension state = {expr, .cursors = NEW_ARRAY(e->compiler, Cursor, expr->comprehension.clauses.count)};
    state.cursors[0] = begin_iteration(e, evaluate_subject(e, expr->comprehension.clauses.items[0]));
    state.scope = scope_open(e, e->frame->scope);
    state.scope->kind = SCOPE_COMPREHENSION;
    return state;
}

bool advance_comprehension(Evaluator *e, Comprehension *state) {
    const Clause *clauses = state->expr->comprehension.clauses.items;
    int clause_count = state->expr->comprehension.clauses.count;
    for (bool is_entering = false; state->level >= 0;) { // the clause at `level` is entered, or else resumed
        Clause clause = clauses[state->level];
        Cursor *cursor = &state->cursors[state->level];
        if (clause.target && is_entering)
            *cursor = begin_iteration(e, evaluate_subject(e, clause));
        if (clause.target) {
            Value item = next_item(e, cursor);
            is_entering = item.kind;
            if (item.kind)
                assign(e, clause.target, item);
        } else {
            is_entering = is_entering && evaluate_static_condition(e, evaluate_subject(e, clause));
        }
        if (is_entering && state->level == clause_count - 1)
            return true;
        state->level += is_entering ? 1 : -1;
    }
    return false;
}

Value evaluate_generator(Evaluator *e, const AstExpr *expr) {
    Comprehension state = begin_comprehension(e, expr);
    Value elements = try_collect_at_run_time(e, &state);
    if (elements.kind)
        return CALL(e, from_prelude(e, "iter"), elements);
    scope_capture(state.scope);
    return new_iterator(e, (Iterator){ITERATOR_GENERATOR, .generator = state});
}

static Value resume_generator(Evaluator *e, Comprehension *state) {
    Frame frame = {.scope = state->scope, .origin.span = state->expr->span};
    frame.is_library = state->expr->span.source->is_library;
    frame.operation = frame.is_library ? e->frame->operation : NULL;
    enter_frame(e, &frame);
    Value item = advance_comprehension(e, state) ? evaluate(e, state->expr->comprehension.element) : ABSENT;
    leave_frame(e);
    return item;
}

// ---- Generator functions

Value create_generator(Evaluator *e, Frame frame) {
    scope_capture(frame.scope);
    return new_iterator(e, (Iterator){ITERATOR_FUNCTION, .frame = CLONE(e->compiler, frame)});
}

static Value resume_function(Evaluator *e, Frame *frame) {
    frame->operation = frame->is_library ? e->frame->operation : NULL;
    enter_frame(e, frame);
    Flow flow = execute_block(e, frame->function->definition->body);
    if (flow == FLOW_DYNAMIC)
        refuse(e, "a generator cannot return on a run-time condition");
    leave_frame(e);
    return flow == FLOW_YIELD ? frame->result : ABSENT;
}

// ---- Taking items

static Value next_zipped(Evaluator *e, const Iterator *zip) {
    ValueList items = {NEW_ARRAY(e->compiler, Value, zip->zip.count), 0, zip->zip.count};
    for (int i = 0; i < zip->zip.count; i++) {
        Value item = next_item(e, &zip->zip.cursors[i]);
        if (zip->zip.is_strict && i > 0 && (item.kind ? items.count < i : items.count > 0))
            refuse(e, "zip() argument %d is %s than argument 1", i + 1, item.kind ? "longer" : "shorter");
        if (item.kind)
            items.items[items.count++] = item;
        else if (!zip->zip.is_strict)
            return ABSENT;
    }
    return items.count ? sequence_value(e, VALUE_TUPLE, items) : ABSENT;
}

static Value next_indexed(Evaluator *e, Iterator *iterator) {
    if (iterator->indexed.length.kind != VALUE_INT)
        refuse_run_time(e, iterator->indexed.length,
                        "the number of these items, which only a 'for' can take one by one,");
    if (iterator->indexed.position >= iterator->indexed.length.integer)
        return ABSENT;
    Value position = int_value(iterator->indexed.position++);
    return CALL(e, iterator->indexed.get_item, position);
}

static Value resume_iterator(Evaluator *e, Iterator *iterator) {
    switch (iterator->kind) {
    case ITERATOR_CURSOR: return next_item(e, &iterator->cursor);
    case ITERATOR_ZIP: return next_zipped(e, iterator);
    case ITERATOR_INDEXED: return next_indexed(e, iterator);
    case ITERATOR_GENERATOR: return resume_generator(e, &iterator->generator);
    case ITERATOR_FUNCTION: return resume_function(e, iterator->frame);
    default: break;
    }
    Value count = iterator->next_count;
    iterator->next_count = apply_binary(e, OPERATOR_ADD, count, int_value(1));
    return count;
}

typedef struct Resumption {
    Iterator *iterator;
    Value item;
} Resumption;

static void run_resumption(Evaluator *e, void *argument) {
    Resumption *resumption = argument;
    resumption->item = resume_iterator(e, resumption->iterator);
}

// An exception ends a generator. Python replaces a StopIteration that leaves one, so no handler may catch that.
static Value resume_inside_try(Evaluator *e, Iterator *iterator) {
    Resumption resumption = {iterator, ABSENT};
    Failure failure = catch_failure(e, run_resumption, &resumption);
    if (failure.outcome == OUTCOME_OK)
        return resumption.item;
    iterator->is_exhausted = true;
    if (is_instance(e, failure.exception, from_prelude(e, "StopIteration")))
        failure.exception = ABSENT;
    resume_failure(e, failure);
}

Value next_item(Evaluator *e, Cursor *cursor) {
    count_steps(e, 1);
    if (cursor->source.kind != VALUE_ITERATOR) {
        ValueList items = cursor->source.sequence->items;
        return cursor->index < items.count ? items.items[cursor->index++] : ABSENT;
    }
    Iterator *iterator = cursor->source.iterator;
    if (iterator->is_exhausted)
        return ABSENT;
    check_changeable(e, iterator->is_global, "an iterator");
    check_outside_region(e, is_older_than_log(e->write_log, iterator->generation), "advance an iterator from outside");
    if (iterator->is_abandoned)
        refuse(e, "a run-time loop has taken items from this iterator, so it cannot be used again");
    if (iterator->is_running)
        refuse(e, "this generator is already running");
    enter_recursion(e);
    iterator->is_running = true;
    bool is_guarded = e->try_depth && iterator->kind == ITERATOR_FUNCTION && !iterator->frame->is_library;
    Value item = is_guarded ? resume_inside_try(e, iterator) : resume_iterator(e, iterator);
    iterator->is_running = false;
    iterator->is_exhausted = !item.kind;
    leave_recursion(e);
    return item;
}

// ---- Items at run-time positions

static bool is_range(const Evaluator *e, Value value) {
    return value.kind == VALUE_TUPLE && value.sequence->subclass == e->classes[CLASS_RANGE];
}

static Size count_zipped_items(Evaluator *e, const Iterator *zip) {
    Size count = NULL;
    for (int i = 0; i < zip->zip.count; i++) {
        const Cursor *cursor = &zip->zip.cursors[i];
        if (cursor->source.kind == VALUE_ITERATOR && cursor->source.iterator->kind == ITERATOR_COUNT)
            continue;
        for (int j = 0; j < i; j++) // as in `zip(items, items)`, which takes pairs
            if (cursor->source.kind == VALUE_ITERATOR && is_same(cursor->source, zip->zip.cursors[j].source))
                return NULL;
        Size own_count = count_remaining_items(e, cursor);
        if (!own_count || (count && zip->zip.is_strict && !size_equal(count, own_count)))
            return NULL;
        count = count ? size_min(count, own_count) : own_count;
    }
    return count;
}

Size count_remaining_items(Evaluator *e, const Cursor *cursor) {
    if (is_range(e, cursor->source))
        return size_constant(e->graph->sizes, cursor->source.sequence->items.count - cursor->index);
    const Iterator *iterator = cursor->source.kind == VALUE_ITERATOR ? cursor->source.iterator : NULL;
    if (!iterator || iterator->is_exhausted || iterator->is_abandoned || (iterator->is_global && e->is_exported) ||
        (e->write_log && is_older_than_log(e->write_log, iterator->generation)))
        return NULL;
    switch (iterator->kind) {
    case ITERATOR_CURSOR: return count_remaining_items(e, &iterator->cursor);
    case ITERATOR_ZIP: return count_zipped_items(e, iterator);
    case ITERATOR_INDEXED:
        return size_plus(expect_size(e, iterator->indexed.length, "a length"), -iterator->indexed.position);
    default: return NULL;
    }
}

Value peek_item(Evaluator *e, const Cursor *cursor, Size offset) {
    if (is_range(e, cursor->source)) {
        ValueList items = cursor->source.sequence->items;
        int64_t step = items.count > 1 ? items.items[1].integer - items.items[0].integer : 1;
        return size_value(
            size_plus(size_times(size_plus(offset, cursor->index), step), items.count ? items.items[0].integer : 0));
    }
    const Iterator *iterator = cursor->source.iterator;
    ValueList items = {0};
    switch (iterator->kind) {
    case ITERATOR_CURSOR: return peek_item(e, &iterator->cursor, offset);
    case ITERATOR_COUNT: return apply_binary(e, OPERATOR_ADD, iterator->next_count, size_value(offset));
    case ITERATOR_INDEXED:
        return CALL(e, iterator->indexed.get_item, size_value(size_plus(offset, iterator->indexed.position)));
    default:
        for (int i = 0; i < iterator->zip.count; i++)
            APPEND(e->compiler, items, peek_item(e, &iterator->zip.cursors[i], offset));
        return sequence_value(e, VALUE_TUPLE, items);
    }
}

void abandon_iteration(const Cursor *cursor) {
    Iterator *iterator = cursor->source.kind == VALUE_ITERATOR ? cursor->source.iterator : NULL;
    if (!iterator)
        return;
    iterator->is_abandoned = true;
    for (int i = 0; iterator->kind == ITERATOR_ZIP && i < iterator->zip.count; i++)
        abandon_iteration(&iterator->zip.cursors[i]);
}

// ---- Starting

static ValueList split_characters(Evaluator *e, const char *text) {
    ValueList items = {0};
    while (*text) {
        int length = 1;
        while (is_continuation_byte(text[length]))
            length++;
        APPEND(e->compiler, items, string_value(e->compiler, format(e->compiler, "%.*s", length, text)));
        text += length;
    }
    return items;
}

Cursor begin_iteration(Evaluator *e, Value iterable) {
    if (is_sequence(iterable) || iterable.kind == VALUE_ITERATOR)
        return (Cursor){iterable, 0};
    if (iterable.kind == VALUE_DICT)
        return (Cursor){sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, iterable.dict->keys)), 0};
    if (iterable.kind == VALUE_STRING) {
        ValueList characters = split_characters(e, expect_text(e, iterable, "a string to take apart"));
        return (Cursor){sequence_value(e, VALUE_TUPLE, characters), 0};
    }
    Value method = special_method(e, iterable, "__iter__");
    if (!method.kind)
        refuse(e, "cannot iterate over %s", describe(e, iterable));
    enter_recursion(e);
    Value iterator = CALL(e, method, iterable);
    if (special_method(e, iterator, "__next__").kind)
        iterator = CALL(e, from_prelude(e, "_take_items"), iterator);
    Cursor cursor = begin_iteration(e, iterator);
    leave_recursion(e);
    return cursor;
}

ValueList iterate(Evaluator *e, Value iterable) {
    Cursor cursor = begin_iteration(e, iterable);
    if (cursor.source.kind != VALUE_ITERATOR) {
        count_steps(e, cursor.source.sequence->items.count);
        return cursor.source.sequence->items;
    }
    ValueList items = {0};
    for (Value item; (item = next_item(e, &cursor)).kind;)
        APPEND(e->compiler, items, item);
    return items;
}

// ---- Built-in functions

BUILTIN(iter) {
    Cursor cursor = begin_iteration(e, arguments[0]);
    return cursor.source.kind == VALUE_ITERATOR ? cursor.source
                                                : new_iterator(e, (Iterator){ITERATOR_CURSOR, .cursor = cursor});
}

BUILTIN(next) {
    if (special_method(e, arguments[0], "__next__").kind && count == 1)
        return CALL(e, special_method(e, arguments[0], "__next__"), arguments[0]);
    if (arguments[0].kind != VALUE_ITERATOR)
        refuse(e, "next() takes an iterator, not %s", describe(e, arguments[0]));
    Value item = next_item(e, &(Cursor){arguments[0], 0});
    if (!item.kind && count == 1) {
        set_exception(e, "StopIteration");
        refuse(e, "next() has no items left");
    }
    return item.kind ? item : arguments[1];
}

BUILTIN(count_from) {
    return new_iterator(e, (Iterator){ITERATOR_COUNT, .next_count = arguments[0]});
}

// Takes a length, and a function from a position to an item.
BUILTIN(indexed) {
    return new_iterator(e, (Iterator){ITERATOR_INDEXED, .indexed = {arguments[0], arguments[1], 0}});
}

// Takes a tuple of iterables, and `strict`.
BUILTIN(zip) {
    ValueList iterables = iterate(e, arguments[0]);
    Cursor *cursors = NEW_ARRAY(e->compiler, Cursor, iterables.count);
    for (int i = 0; i < iterables.count; i++)
        cursors[i] = begin_iteration(e, iterables.items[i]);
    return new_iterator(
        e, (Iterator){ITERATOR_ZIP, .zip = {cursors, iterables.count, evaluate_static_condition(e, arguments[1])}});
}

const Builtin iterator_builtins[] = {
    {"iter", iter, 1, 1, 0}, {"next", next, 1, 2, 0},        {"_count", count_from, 1, 1, 0},
    {"_zip", zip, 2, 2, 0},  {"_indexed", indexed, 2, 2, 0}, {0},
};
