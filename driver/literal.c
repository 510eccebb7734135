// Tensors written on the command line.
#include "driver/literal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct LiteralNumber {
    DType dtype;
    Scalar value;
    double imaginary; // of a c128, whose real part is `value`
} LiteralNumber;

typedef struct LiteralReader {
    Compiler *compiler;
    const char *name, *text, *cursor;
    int rank; // -1 until a number or an empty list determines it
    int64_t sizes[MAX_RANK];
    LIST(LiteralNumber) numbers;
} LiteralReader;

static _Noreturn void fail_parse(const LiteralReader *r, const char *reason) {
    fail(r->compiler, "cannot read %s=%s: %s", r->name, r->text, reason);
}

static bool accept_token(LiteralReader *r, const char *token) {
    r->cursor += strspn(r->cursor, " \t\n");
    bool is_next = strncmp(r->cursor, token, strlen(token)) == 0;
    r->cursor += is_next ? strlen(token) : 0;
    return is_next;
}

static LiteralNumber read_real_number(LiteralReader *r) {
    if (accept_token(r, "True") || accept_token(r, "true"))
        return (LiteralNumber){DTYPE_BOOL, .value.i = 1};
    if (accept_token(r, "False") || accept_token(r, "false"))
        return (LiteralNumber){DTYPE_BOOL, .value.i = 0};
    char *float_end, *integer_end;
    double real = strtod(r->cursor, &float_end);
    errno = 0;
    int64_t integer = strtoll(r->cursor, &integer_end, 10);
    if (float_end == r->cursor)
        fail_parse(r, "a value is a number, a literal such as [[1,2],[3,4]], or a .npy or .safetensors file");
    r->cursor = float_end;
    return integer_end == float_end && !errno ? (LiteralNumber){DTYPE_I64, .value.i = integer}
                                              : (LiteralNumber){DTYPE_F64, .value.f = real};
}

// Also reads 2j and 1+2j.
static LiteralNumber read_number(LiteralReader *r) {
    LiteralNumber number = read_real_number(r);
    Scalar real = scalar_apply(OP_CAST, DTYPE_F64, number.dtype, &number.value);
    if (accept_token(r, "j"))
        return (LiteralNumber){DTYPE_C128, .imaginary = real.f};
    char *end;
    double imaginary = strtod(r->cursor, &end);
    if ((*r->cursor != '+' && *r->cursor != '-') || *end != 'j')
        return number;
    r->cursor = end + 1;
    return (LiteralNumber){DTYPE_C128, real, imaginary};
}

static void store_number(DType dtype, void *elements, int64_t index, LiteralNumber number) {
    DType component = dtype_component(dtype);
    Scalar real = scalar_apply(OP_CAST, component, dtype_component(number.dtype), &number.value);
    scalar_store(component, elements, dtype_is_complex(dtype) ? 2 * index : index, real);
    if (dtype_is_complex(dtype))
        scalar_store(component, elements, 2 * index + 1, (Scalar){.f = number.imaginary});
}

static void unify_rank(LiteralReader *r, int rank) {
    if (r->rank >= 0 && r->rank != rank)
        fail_parse(r, "its lists are not nested evenly");
    r->rank = rank;
}

static void read_value(LiteralReader *r, int depth) {
    if (!accept_token(r, "[")) {
        APPEND(r->compiler, r->numbers, read_number(r));
        unify_rank(r, depth);
        return;
    }
    if (depth == MAX_RANK)
        fail_parse(r, "its lists are nested too deeply");
    int64_t count = 0;
    for (bool has_separator = true; !accept_token(r, "]"); has_separator = accept_token(r, ","), count++) {
        if (!has_separator || !*r->cursor)
            fail_parse(r, "a comma or a closing bracket is missing");
        read_value(r, depth + 1);
    }
    if (count == 0)
        unify_rank(r, depth + 1);
    if (r->sizes[depth] >= 0 && r->sizes[depth] != count)
        fail_parse(r, "its rows differ in length");
    r->sizes[depth] = count;
}

Binding literal_parse(Compiler *c, const char *name, const char *text) {
    LiteralReader r = {.compiler = c, .name = name, .text = text, .cursor = text, .rank = -1};
    memset(r.sizes, -1, sizeof r.sizes);
    read_value(&r, 0);
    if (accept_token(&r, "") && *r.cursor)
        fail_parse(&r, format(c, "'%s' is left over", r.cursor));
    DType dtype = DTYPE_BOOL;
    FOR_EACH (number, r.numbers)
        dtype = MAX(dtype, number.dtype); // of bool, i64, f64 and c128, each holds those before it
    void *elements = allocate(c, r.numbers.count, dtype_bytes(dtype));
    for (int i = 0; i < r.numbers.count; i++)
        store_number(dtype, elements, i, r.numbers.items[i]);
    return (Binding){.name = name,
                     .dtype = dtype,
                     .rank = r.rank,
                     .sizes = duplicate(c, r.sizes, r.rank, sizeof *r.sizes),
                     .bytes = elements};
}
