// Values as text: str(), repr(), f-strings, messages and print().
//
// What is known only at run time leaves a hole in the string. Its text there, such as a size's name or a tensor's
// type, serves for errors when compiling.
#include "frontend/trace/tensor.h"

#include <ctype.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BYTES_PER_STEP = 64 };

typedef struct Writer {
    Evaluator *evaluator;
    Text text;
    HoleList holes;
    bool is_brief; // dtypes and shapes are written as in types, for the library's messages
} Writer;

static Writer new_writer(Evaluator *e) {
    return (Writer){.evaluator = e, .text.compiler = e->compiler};
}

static Value finish(Writer *w) {
    String string = {text_string(&w->text), w->holes};
    count_steps(w->evaluator, (int64_t)w->text.length / BYTES_PER_STEP);
    return (Value){VALUE_STRING, .string = CLONE(w->text.compiler, string)};
}

static void write_hole(Writer *w, Hole hole, const char *stand_in) {
    hole.start = w->text.length;
    text_add(&w->text, "%s", stand_in);
    hole.end = w->text.length;
    APPEND(w->text.compiler, w->holes, hole);
}

static void write_string(Writer *w, const String *string) {
    FOR_EACH (hole, string->holes) {
        hole.start += w->text.length;
        hole.end += w->text.length;
        APPEND(w->text.compiler, w->holes, hole);
    }
    text_add_bytes(&w->text, string->text, strlen(string->text));
}

// The fewest digits that give the same number back.
static const char *float_text(Compiler *c, double value) {
    if (!isfinite(value))
        return isnan(value) ? "nan" : value < 0 ? "-inf" : "inf";
    int decimals = 0;
    while (decimals < DBL_DECIMAL_DIG && strtod(format(c, "%.*e", decimals, value), NULL) != value)
        decimals++;
    const char *scientific = format(c, "%.*e", decimals, value);
    int exponent = (int)strtol(strchr(scientific, 'e') + 1, NULL, 10);
    return exponent < -4 || exponent >= 16 ? scientific : format(c, "%.*f", MAX(decimals - exponent, 1), value);
}

static const char *number_text(Evaluator *e, Value number) {
    switch (number.kind) {
    case VALUE_BOOL: return number.integer ? "True" : "False";
    case VALUE_INT: return format(e->compiler, "%" PRId64, number.integer);
    case VALUE_FLOAT: return float_text(e->compiler, number.real);
    case VALUE_SIZE: return size_string(number.size);
    default: return format(e->compiler, "<%s>", describe(e, number));
    }
}

// Python's mini-language, as far as the runtime prints it: [[fill]align][sign][0][width][,][.precision][type]
static void check_format(Evaluator *e, Value number, const char *specification) {
    const char *rest = specification;
    rest += *rest && rest[1] && strchr("<>^=", rest[1]) ? 2 : *rest && strchr("<>^=", *rest);
    rest += *rest && strchr("+- ", *rest);
    size_t width = strspn(rest, "0123456789");
    rest += width;
    rest += *rest == ',' || *rest == '_';
    size_t precision = *rest == '.' ? strspn(rest + 1, "0123456789") : 0;
    rest += precision ? precision + 1 : 0;
    rest += *rest && strchr(number_dtype(number) == DTYPE_F64 ? "eEfFgG%" : "eEfFgG%d", *rest);
    if (*rest || width > 3 || precision > 2)
        refuse(e, "'%s' is not a format for %s that the language has; try one like '8.3f'", specification,
               describe(e, number));
}

static void write_number(Writer *w, Value number, const char *specification) {
    const char *text = number_text(w->evaluator, number);
    if (is_constant_number(number) && !*specification) {
        text_add(&w->text, "%s", text);
        return;
    }
    check_format(w->evaluator, number, specification);
    write_hole(w, (Hole){.number = number, .detail = specification}, text);
}

// PyTorch names the last step of a tensor's history. This goes by the name of the operation that made it.
static const char *history_name(Compiler *c, const TensorImpl *tensor) {
    Text name = {.compiler = c};
    const char *maker = tensor->producer_op_name ? tensor->producer_op_name : "copy";
    for (const char *letter = maker; *letter; letter++)
        if (*letter != '_')
            text_add(&name, "%c", letter == maker || letter[-1] == '_' ? toupper(*letter) : *letter);
    return format(c, "<%sBackward0>", text_string(&name));
}

static const char *history_suffix(Compiler *c, const TensorImpl *tensor, const TapeEntry *history) {
    if (!history || history->kind == TAPE_LEAF)
        return history ? "requires_grad=True" : "";
    return format(c, "grad_fn=%s", history_name(c, tensor));
}

static void write_tensor(Writer *w, Value value) {
    Evaluator *e = w->evaluator;
    Traced now = tensor_read(e, expect_tensor(e, value));
    Hole hole = {.tensor = graph_cast(now.node, value.tensor->dtype),
                 .detail = history_suffix(e->compiler, value.tensor, now.grad_fn),
                 .is_complex = dtype_is_complex(value.tensor->dtype)};
    write_hole(w, hole, describe(e, value));
}

static void write_quoted(Writer *w, const char *text) {
    char quote = strchr(text, '\'') && !strchr(text, '"') ? '"' : '\'';
    text_add(&w->text, "%c", quote);
    for (; *text; text++) {
        const char *escaped = strchr("\nn\rr\tt", *text);
        if (!iscntrl((unsigned char)*text))
            text_add(&w->text, *text == quote || *text == '\\' ? "\\%c" : "%c", *text);
        else if (escaped)
            text_add(&w->text, "\\%c", escaped[1]);
        else
            text_add(&w->text, "\\x%02x", *text);
    }
    text_add(&w->text, "%c", quote);
}

static void write_value(Writer *w, Value value, bool is_repr);

static void write_items(Writer *w, Value collection, const char *opening, const char *closing) {
    Evaluator *e = w->evaluator;
    ValueList items = iterate(e, collection);
    text_add(&w->text, "%s", opening);
    for (int i = 0; i < items.count; i++) {
        text_add(&w->text, "%s", i ? ", " : "");
        write_value(w, items.items[i], true);
        if (collection.kind == VALUE_DICT) {
            text_add(&w->text, ": ");
            write_value(w, dict_get(e, collection.dict, items.items[i]), true);
        }
    }
    text_add(&w->text, "%s", closing);
}

static bool is_torch_class(const Evaluator *e, const Object *class) {
    return class == e->classes[CLASS_TENSOR] || class == e->classes[CLASS_SHAPE] || class == e->classes[CLASS_DTYPE];
}

static void write_builtin(Writer *w, Value value) {
    Evaluator *e = w->evaluator;
    switch (value.kind) {
    case VALUE_NONE: text_add(&w->text, "None"); break;
    case VALUE_ELLIPSIS: text_add(&w->text, "Ellipsis"); break;
    case VALUE_STRING: write_quoted(w, value.string->text); break;
    case VALUE_TUPLE: write_items(w, value, "(", value.sequence->items.count == 1 ? ",)" : ")"); break;
    case VALUE_LIST: write_items(w, value, "[", "]"); break;
    case VALUE_DICT: write_items(w, value, "{", "}"); break;
    case VALUE_TENSOR: write_tensor(w, value); break;
    case VALUE_CLASS:
        text_add(&w->text, "<class '%s%s'>", is_torch_class(e, value.object) ? "torch." : "", value.object->name);
        break;
    default: text_add(&w->text, "<%s>", describe(e, value));
    }
}

static void write_value(Writer *w, Value value, bool is_repr) {
    Evaluator *e = w->evaluator;
    Value method = is_repr ? ABSENT : special_method(e, value, "__str__");
    if (!method.kind)
        method = special_method(e, value, "__repr__");
    enter_recursion(e);
    if (value.kind == VALUE_STRING && !is_repr)
        write_string(w, value.string);
    else if (is_number(value))
        write_number(w, value, "");
    else if (w->is_brief && value.kind == VALUE_DTYPE)
        text_add(&w->text, "%s", dtype_name(value.integer));
    else if (w->is_brief && class_of(e, value) == e->classes[CLASS_SHAPE])
        write_items(w, value, "[", "]");
    else if (method.kind)
        write_value(w, CALL(e, method, value), false);
    else
        write_builtin(w, value);
    leave_recursion(e);
}

static void write_formatted(Writer *w, Value value, const char *specification) {
    Evaluator *e = w->evaluator;
    if (value.kind == VALUE_TENSOR && tensor_get_logical_rank(value.tensor) == 0)
        value = CALL(e, from_prelude(e, "_number"), value);
    if (is_number(value))
        write_number(w, value, specification);
    else if (!*specification)
        write_value(w, value, false);
    else if (value.kind == VALUE_STRING)
        write_value(w, CALL(e, from_prelude(e, "_align"), value, string_value(e->compiler, specification)), false);
    else
        refuse(e, "the format '%s' is for a number or a string, not %s", specification, describe(e, value));
}

static Value convert(Evaluator *e, Value value, bool is_repr) {
    Writer w = new_writer(e);
    write_value(&w, value, is_repr);
    return finish(&w);
}

Value evaluate_fstring(Evaluator *e, const AstExpr *expr) {
    Writer w = new_writer(e);
    w.is_brief = e->frame->is_library;
    FOR_EACH (piece, expr->items) {
        if (piece->kind != EXPR_FIELD) {
            write_value(&w, evaluate(e, piece), false);
            continue;
        }
        Value value = evaluate(e, piece->field.value);
        if (piece->field.conversion)
            value = convert(e, value, piece->field.conversion == 'r');
        const AstExpr *given = piece->field.specification;
        const char *specification = given ? expect_text(e, evaluate(e, given), "a format") : "";
        set_current_span(e, piece->span);
        write_formatted(&w, value, specification);
    }
    return finish(&w);
}

const String *to_string(Evaluator *e, Value value) {
    return value.kind == VALUE_STRING ? value.string : convert(e, value, false).string;
}

const char *to_repr(Evaluator *e, Value value) {
    return convert(e, value, true).string->text;
}

const char *expect_text(Evaluator *e, Value value, const char *what) {
    if (value.kind != VALUE_STRING)
        refuse(e, "%s must be a string, not %s", what, describe(e, value));
    if (value.string->holes.count)
        refuse(e, "%s cannot hold anything that is formatted at run time; such a string can only be printed", what);
    count_steps(e, (int64_t)strlen(value.string->text) / BYTES_PER_STEP);
    return value.string->text;
}

static Node *read_first_elements(Evaluator *e, Node *tensor) {
    SizePool *sizes = e->graph->sizes;
    Shape flat = {1, {shape_count_elements(sizes, &tensor->shape)}};
    View flattened = view_reshape(sizes, &tensor->shape, &flat);
    View padded = view_pad(&flat, 0, size_constant(sizes, 0), size_constant(sizes, MAX_MESSAGE_ELEMENTS));
    return graph_view(graph_view(tensor, &flattened.forward), &padded.forward);
}

static void add_hole(Evaluator *e, Message *message, Hole hole, const char *description) {
    Compiler *c = e->compiler;
    Value number = hole.number;
    const Node *node = hole.tensor ? hole.tensor : number.kind == VALUE_RUNTIME ? number.node : NULL;
    if (node && node->graph != e->graph)
        refuse_foreign(e);
    MessagePiece piece = {hole.tensor ? PRINT_TENSOR : PRINT_NUMBER, hole.detail,
                          hole.tensor ? node->dtype : number_dtype(number), .description = description};
    int first_size = message->values.count;
    if (hole.tensor) {
        piece.value = read_first_elements(e, hole.tensor);
        for (int axis = 0; axis < node->shape.rank; axis++)
            APPEND(c, message->values, node->shape.sizes[axis]);
    } else if (node) {
        piece.value = number_node(e, number, piece.dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_I64);
    } else {
        bool is_float = number.kind == VALUE_FLOAT; // then `integer` has its bits
        APPEND(c, message->values,
               is_float ? size_constant(e->graph->sizes, number.integer) : expect_size(e, number, ""));
        piece.description = number.kind == VALUE_SIZE ? NULL : description;
    }
    piece.size_count = message->values.count - first_size;
    message_add_piece(c, message, piece);
}

Message to_message(Evaluator *e, const String *string) {
    Compiler *c = e->compiler;
    Message message = {.span = origin_user_span(c->origin)};
    size_t done = 0;
    FOR_EACH (hole, string->holes) {
        message_add_text(c, &message, string->text + done, hole.start - done);
        add_hole(e, &message, hole, format(c, "%.*s", (int)(hole.end - hole.start), string->text + hole.start));
        done = hole.end;
    }
    message_add_text(c, &message, string->text + done, strlen(string->text) - done);
    return message;
}

static void print_text(Evaluator *e, const char *text, size_t length) {
    if (length)
        graph_add_print(e->graph, (Print){PRINT_TEXT, .text = format(e->compiler, "%.*s", (int)length, text)});
}

BUILTIN(print) {
    if (e->discards_prints)
        return NONE;
    const String *string = to_string(e, arguments[0]);
    size_t done = 0;
    FOR_EACH (hole, string->holes) {
        print_text(e, string->text + done, hole.start - done);
        Node *node = hole.tensor ? hole.tensor : number_node(e, hole.number, number_dtype(hole.number));
        if (node->graph != e->graph)
            refuse_foreign(e);
        graph_add_print(e->graph, (Print){hole.tensor ? PRINT_TENSOR : PRINT_NUMBER, hole.detail, .value = node,
                                          .is_complex = hole.is_complex});
        done = hole.end;
    }
    print_text(e, string->text + done, strlen(string->text) - done);
    return NONE;
}

BUILTIN(history_text) {
    return string_value(e->compiler, history_name(e->compiler, expect_tensor(e, arguments[0])));
}

BUILTIN(repr) {
    return convert(e, arguments[0], true);
}

BUILTIN(format_value) {
    Writer w = new_writer(e);
    write_formatted(&w, arguments[0], count > 1 ? expect_text(e, arguments[1], "a format") : "");
    return finish(&w);
}

// Joins the str() of each item.
BUILTIN(concatenate) {
    Writer w = new_writer(e);
    ValueList items = iterate(e, arguments[0]);
    FOR_EACH (item, items)
        write_value(&w, item, false);
    return finish(&w);
}

BUILTIN(parse_number) {
    const char *text = expect_text(e, arguments[0], "a number's text");
    char *end = NULL;
    Value number = builtin->variant ? float_value(strtod(text, &end)) : int_value(strtoll(text, &end, 10));
    bool overflows = !builtin->variant && (number.integer == INT64_MAX || number.integer == INT64_MIN);
    if (end == text || end[strspn(end, " \t\n")] || overflows)
        refuse(e, "%s is not %s", to_repr(e, arguments[0]), builtin->variant ? "a float" : "an int of 64 bits");
    return number;
}

// Rounds the decimal digits of a constant, which scaling it could change.
BUILTIN(round_digits) {
    int digits = (int)MIN(expect_constant(e, arguments[1], "the number of digits"), DBL_MAX_10_EXP + DBL_DECIMAL_DIG);
    return float_value(strtod(format(e->compiler, "%.*f", digits, arguments[0].real), NULL));
}

BUILTIN(ord) {
    const unsigned char *text = (const unsigned char *)expect_text(e, arguments[0], "the argument of ord()");
    if (length_of(e, arguments[0]) != 1)
        refuse(e, "ord() takes one character");
    int64_t code = text[1] ? *text & 0x7f >> strlen((const char *)text) : *text;
    while (*++text)
        code = code << 6 | (*text & 0x3f);
    return int_value(code);
}

BUILTIN(chr) {
    int64_t code = expect_constant(e, arguments[0], "the argument of chr()");
    if (!is_character(code))
        refuse(e, "%" PRId64 " is not a character that a string can hold", code);
    Writer w = new_writer(e);
    add_character(&w.text, (uint32_t)code);
    return finish(&w);
}

const Builtin string_builtins[] = {
    {"repr", repr, 1, 1, 0},
    {"format", format_value, 1, 2, 0},
    {"ord", ord, 1, 1, 0},
    {"chr", chr, 1, 1, 0},
    {"_print", print, 1, 1, 0},
    {"_history_name", history_text, 1, 1, 0},
    {"_concatenate", concatenate, 1, 1, 0},
    {"_round_digits", round_digits, 2, 2, 0},
    {"_parse_int", parse_number, 1, 1, false},
    {"_parse_float", parse_number, 1, 1, true},
    {0},
};
