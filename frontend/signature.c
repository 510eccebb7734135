// Reading annotations as types, and matching values against them.
#include "frontend/signature.h"

#include "frontend/trace/tensor.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_LEAVES = 100000 };

static bool is_name(const AstExpr *expr, const char *name) {
    return expr->kind == EXPR_NAME && strcmp(expr->text, name) == 0;
}

static AstExprList subscripts_of(const AstExpr *annotation) {
    return annotation->right->kind == EXPR_TUPLE ? annotation->right->items
                                                 : (AstExprList){(AstExpr **)&annotation->right, 1, 1};
}

// DTYPE_COUNT unless it is a dtype's own name, or a constant that holds one.
static DType named_dtype(const Scope *scope, const AstExpr *head) {
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (is_name(head, dtype_name(dtype)))
            return dtype;
    Value named = head->kind == EXPR_NAME ? scope_get(scope, head->text) : ABSENT;
    return named.kind == VALUE_DTYPE ? (DType)named.integer : DTYPE_COUNT;
}

// A name such as float32 or i128 can only have been meant as a dtype.
static void refuse_if_like_dtype(Evaluator *e, const AstExpr *head) {
    const char *name = head->kind == EXPR_ATTRIBUTE ? head->name : head->kind == EXPR_NAME ? head->text : "";
    size_t letters = strspn(name, "abcefilmnoptux");
    if (letters && name[letters] && !name[letters + strspn(name + letters, "0123456789")])
        fail_at(e->compiler, head->span,
                "'%s' is not a dtype in a type; those are f16, bf16, f32, f64, c64, c128, i8, i16, i32, "
                "i64, u8 and bool",
                span_text(e->compiler, head->span));
}

// One item between a tensor type's brackets. A constant tuple stands for its items.
static void read_sizes(Evaluator *e, Annotation *type, AstExpr *item) {
    bool is_several = item->kind == EXPR_STARRED || item->kind == EXPR_TUPLE ||
                      (item->kind == EXPR_NAME && is_sequence(scope_get(type->scope, item->text)));
    if (is_name(item, "requires_grad")) {
        type->requires_grad = true;
    } else if (is_several) {
        set_current_span(e, item->span);
        ValueList sizes = iterate(e, evaluate_in(e, type->scope, item->kind == EXPR_STARRED ? item->operand : item));
        FOR_EACH (size, sizes) {
            AstExpr constant = {EXPR_INT, item->span, .integer = expect_constant(e, size, "a size in a tuple")};
            APPEND(e->compiler, type->sizes, CLONE(e->compiler, constant));
        }
    } else {
        APPEND(e->compiler, type->sizes, item);
    }
}

// A tuple is a parameter's type only if its length is fixed and one of its items is shaped.
static void read_tuple(Evaluator *e, Annotation *type, AstExprList items) {
    if (items.count && LAST(items)->kind == EXPR_ELLIPSIS)
        return;
    FOR_EACH (item, items) {
        const Annotation *item_type = item->kind == EXPR_NONE ? NULL : read_type(e, type->scope, item);
        APPEND(e->compiler, type->items, item_type);
        if (item_type && type_is_shaped(item_type))
            type->kind = TYPE_LIST;
    }
}

static void read_subscripted(Evaluator *e, Annotation *type) {
    const AstExpr *head = type->annotation->left;
    AstExprList items = subscripts_of(type->annotation);
    DType dtype = named_dtype(type->scope, head);
    if (is_name(head, "list") && items.count == 2) {
        type->kind = TYPE_LIST;
        type->element = read_type(e, type->scope, items.items[0]);
        APPEND(e->compiler, type->sizes, items.items[1]);
    } else if (is_name(head, "tuple")) {
        read_tuple(e, type, items);
    } else if (dtype != DTYPE_COUNT) {
        type->kind = TYPE_TENSOR;
        type->dtype = dtype;
        FOR_EACH (item, items)
            read_sizes(e, type, item);
    } else {
        refuse_if_like_dtype(e, head);
    }
}

const Annotation *read_type(Evaluator *e, Scope *scope, const AstExpr *annotation) {
    Annotation type = {.annotation = annotation, .scope = scope};
    if (annotation && annotation->kind == EXPR_SUBSCRIPT)
        read_subscripted(e, &type);
    if (annotation && annotation->kind == EXPR_NAME)
        type.kind = is_name(annotation, "int") ? TYPE_INT : is_name(annotation, "float") ? TYPE_FLOAT : TYPE_OTHER;
    bool is_dotted = annotation && annotation->kind == EXPR_ATTRIBUTE && annotation->operand->kind == EXPR_NAME;
    Value named = ABSENT;
    if (annotation && (is_dotted || annotation->kind == EXPR_NAME))
        named = scope_get(scope, is_dotted ? annotation->operand->text : annotation->text);
    if (is_dotted)
        named = named.kind == VALUE_NAMESPACE ? object_get(named.object, annotation->name) : ABSENT;
    if (named.kind == VALUE_CLASS && named.object->fields.count) {
        type.kind = named.object->is_record ? TYPE_RECORD : TYPE_OTHER;
        type.record = named.object;
    }
    return CLONE(e->compiler, type);
}

bool type_is_shaped(const Annotation *type) {
    return type->element ? type_is_shaped(type->element) : type->kind >= TYPE_TENSOR;
}

const Annotation *get_item_type(const Annotation *type, int index) {
    return type->element ? type->element : type->items.items[index];
}

int list_length(Evaluator *e, const Annotation *type) {
    if (!type->element)
        return type->items.count;
    const AstExpr *expr = type->sizes.items[0];
    Value length = evaluate_in(e, type->scope, expr);
    if (length.kind != VALUE_INT || length.integer < 0 || length.integer > MAX_LEAVES)
        fail_at(e->compiler, expr->span, "the length of a list must be a constant from 0 to %d", MAX_LEAVES);
    return (int)length.integer;
}

static void flatten_list(Evaluator *e, LeafParameter whole, LeafParameterList *leaves) {
    int length = list_length(e, whole.type);
    if (whole.value.kind && (!is_sequence(whole.value) || length_of(e, whole.value) != length)) {
        APPEND(e->compiler, *leaves, whole);
        return;
    }
    for (int i = 0; i < length; i++) {
        Value item = whole.value.kind ? whole.value.sequence->items.items[i] : ABSENT;
        const Annotation *item_type = get_item_type(whole.type, i);
        if (item_type)
            flatten_type(e, (LeafParameter){format(e->compiler, "%s.%d", whole.name, i), item_type, item}, leaves);
    }
}

// A value that lacks the structure of its type is a leaf, which no check accepts.
void flatten_type(Evaluator *e, LeafParameter whole, LeafParameterList *leaves) {
    if (leaves->count == MAX_LEAVES)
        refuse(e, "a function cannot have more than %d parameters, counting each field of a record", MAX_LEAVES);
    enter_recursion(e);
    if (whole.type->kind == TYPE_LIST) {
        flatten_list(e, whole, leaves);
    } else if (whole.type->kind == TYPE_RECORD && (!whole.value.kind || class_of(e, whole.value)->fields.count)) {
        FOR_EACH (field, whole.type->record->fields) {
            Value part = whole.value.kind ? get_attribute(e, whole.value, field.name) : ABSENT;
            flatten_type(e, (LeafParameter){format(e->compiler, "%s.%s", whole.name, field.name), field.type, part},
                         leaves);
        }
    } else {
        APPEND(e->compiler, *leaves, whole);
    }
    leave_recursion(e);
}

const char *bare_size_name(const Annotation *type, int axis) {
    const AstExpr *size = type->sizes.items[axis];
    return size->kind == EXPR_NAME && !is_number(scope_get(type->scope, size->text)) ? size->text : NULL;
}

Size evaluate_size(Evaluator *e, const Annotation *type, int axis, const Table *sizes) {
    const AstExpr *expr = type->sizes.items[axis];
    Scope scope = {.names = *sizes, .parent = type->scope};
    Value value = evaluate_in(e, CLONE(e->compiler, scope), expr);
    if (!is_size(value))
        fail_at(e->compiler, expr->span, "a size must be an int, not %s", describe(e, value));
    if (value.kind == VALUE_INT && value.integer < 0)
        fail_at(e->compiler, expr->span, "a size cannot be negative; give a size that varies a name, such as N");
    return expect_size(e, value, "a size");
}

static bool has_rank(LeafParameter leaf) {
    return leaf.type->kind == TYPE_TENSOR && leaf.value.kind == VALUE_TENSOR &&
           tensor_get_logical_rank(leaf.value.tensor) == leaf.type->sizes.count;
}

static void bind_bare_names(Evaluator *e, LeafParameter leaf, Scope *scope, bool only_computed) {
    for (int axis = 0; has_rank(leaf) && axis < leaf.type->sizes.count; axis++) {
        const char *name = bare_size_name(leaf.type, axis);
        Size size = tensor_shape(leaf.value.tensor)->sizes[axis];
        if (name && !table_find(&scope->names, name) && (size->is_computed || !only_computed))
            scope_set(e, scope, name, size_value(size));
    }
}

static bool fits_number_type(LeafParameter leaf) {
    if (!is_number(leaf.value))
        return false;
    return leaf.type->kind == TYPE_FLOAT || (leaf.type->kind == TYPE_INT && number_dtype(leaf.value) != DTYPE_F64);
}

static _Noreturn void refuse_leaf(Evaluator *e, LeafParameter leaf, const char *detail) {
    refuse(e, "%s is %s, but its type says %s%s", leaf.name, describe(e, leaf.value),
           span_text(e->compiler, leaf.type->annotation->span), detail);
}

static void check_leaf(Evaluator *e, LeafParameter leaf, const Table *sizes) {
    if (leaf.type->kind == TYPE_OTHER || fits_number_type(leaf))
        return;
    if (!has_rank(leaf) || leaf.value.tensor->dtype != leaf.type->dtype)
        refuse_leaf(e, leaf, "");
    for (int axis = 0; axis < leaf.type->sizes.count; axis++) {
        Size actual = tensor_shape(expect_tensor(e, leaf.value))->sizes[axis];
        Size declared = evaluate_size(e, leaf.type, axis, sizes);
        if (size_equal(actual, declared))
            continue;
        if (!sizes_may_match(actual, declared))
            refuse_leaf(e, leaf,
                        format(e->compiler, ": dim %d is %s, and here that type needs %s", axis, size_string(actual),
                               size_string(declared)));
        Message message = {.span = origin_user_span(e->compiler->origin),
                           .text = format(e->compiler, "dim %d of %s is {}, but its type says {}", axis, leaf.name)};
        APPEND(e->compiler, message.values, actual);
        APPEND(e->compiler, message.values, declared);
        require_equal_sizes(e->graph, actual, declared, message);
    }
}

void bind_sizes(Evaluator *e, const Closure *function, Scope *scope) {
    LeafParameterList leaves = {0};
    FOR_EACH (parameter, function->parameters)
        flatten_type(e, (LeafParameter){parameter.name, parameter.type, table_get(&scope->names, parameter.name)},
                     &leaves);
    FOR_EACH (leaf, leaves)
        bind_bare_names(e, leaf, scope, false);
    FOR_EACH (leaf, leaves)
        if (function->is_exported && leaf.type->kind >= TYPE_TENSOR && leaf.value.kind != VALUE_NONE)
            check_leaf(e, leaf, &scope->names);
}

static void check_tuple(Evaluator *e, AstExprList annotations, Value result, Scope *sizes) {
    if (annotations.count == 2 && annotations.items[1]->kind == EXPR_ELLIPSIS)
        return;
    if (!is_sequence(result) || length_of(e, result) != annotations.count)
        refuse(e, "the result is %s, but its type says that it has %d parts",
               is_sequence(result)
                   ? format(e->compiler, "a %s of %d", describe(e, result), result.sequence->items.count)
                   : describe(e, result),
               annotations.count);
    for (int i = 0; i < annotations.count; i++)
        check_result(e, annotations.items[i], result.sequence->items.items[i], sizes);
}

void check_result(Evaluator *e, const AstExpr *annotation, Value result, Scope *sizes) {
    bool is_generic = annotation->kind == EXPR_SUBSCRIPT;
    if (annotation->kind == EXPR_TUPLE) {
        check_tuple(e, annotation->items, result, sizes);
    } else if (is_generic && (is_name(annotation->left, "tuple") || is_name(annotation->left, "Tuple"))) {
        check_tuple(e, subscripts_of(annotation), result, sizes);
    } else if (annotation->kind == EXPR_NONE && result.kind != VALUE_NONE) {
        refuse(e, "the result is %s, but its type says None", describe(e, result));
    } else {
        LeafParameterList leaves = {0};
        flatten_type(e, (LeafParameter){"the result", read_type(e, sizes->parent, annotation), result}, &leaves);
        FOR_EACH (leaf, leaves) {
            bind_bare_names(e, leaf, sizes, true);
            check_leaf(e, leaf, &sizes->names);
        }
    }
}
