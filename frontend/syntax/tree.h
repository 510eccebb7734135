// The syntax tree, and the way to it from text.
#pragma once

#include "support/list.h"
#include "support/text.h"

// X(NAME, as written, the stem of its special method)
#define OPERATORS(X)                                                                                                   \
    X(ADD, "+", "add")                                                                                                 \
    X(SUB, "-", "sub")                                                                                                 \
    X(MUL, "*", "mul")                                                                                                 \
    X(MATMUL, "@", "matmul")                                                                                           \
    X(DIV, "/", "truediv")                                                                                             \
    X(FLOOR_DIV, "//", "floordiv")                                                                                     \
    X(MOD, "%", "mod")                                                                                                 \
    X(POW, "**", "pow")                                                                                                \
    X(AND, "&", "and")                                                                                                 \
    X(OR, "|", "or")                                                                                                   \
    X(XOR, "^", "xor")                                                                                                 \
    X(SHL, "<<", "lshift")                                                                                             \
    X(SHR, ">>", "rshift")                                                                                             \
    X(EQ, "==", "eq")                                                                                                  \
    X(NE, "!=", "ne")                                                                                                  \
    X(LT, "<", "lt")                                                                                                   \
    X(LE, "<=", "le")                                                                                                  \
    X(GT, ">", "gt")                                                                                                   \
    X(GE, ">=", "ge")                                                                                                  \
    X(IS, "is", "is")                                                                                                  \
    X(IS_NOT, "is not", "is_not")                                                                                      \
    X(IN, "in", "in")                                                                                                  \
    X(NOT_IN, "not in", "not_in")                                                                                      \
    X(NEGATE, "-", "neg")                                                                                              \
    X(PLUS, "+", "pos")                                                                                                \
    X(INVERT, "~", "invert")                                                                                           \
    X(NOT, "not", "not")

typedef enum {
#define X(NAME, symbol, stem) OPERATOR_##NAME,
    OPERATORS(X)
#undef X
} Operator;

typedef struct AstExpr AstExpr;
typedef LIST(AstExpr *) AstExprList;
typedef LIST(struct Stmt *) StmtList;

typedef enum { FORMAL_PLAIN, FORMAL_KEYWORD_ONLY, FORMAL_REST, FORMAL_KEYWORDS } FormalKind;

// A parameter in a definition.
typedef struct Formal {
    FormalKind kind;
    const char *name; // NULL for a bare `*`, until the definition is complete
    Span span;
    AstExpr *annotation, *fallback;
} Formal;
typedef LIST(Formal) FormalList;

// A def, a lambda or a class.
typedef struct Definition {
    const char *name, *docstring;
    Span span; // of the name
    AstExprList decorators;
    FormalList formals;
    AstExpr *returns;
    AstExprList bases;
    StmtList body;
    bool is_generator;
} Definition;

// `for target in subject` in a comprehension, or `if subject` when there is no target.
typedef struct Clause {
    AstExpr *target, *subject;
} Clause;
typedef LIST(Clause) ClauseList;

typedef enum {
    EXPR_NONE,
    EXPR_ELLIPSIS,
    EXPR_BOOL,      // integer
    EXPR_INT,       // integer
    EXPR_FLOAT,     // real
    EXPR_IMAGINARY, // real
    EXPR_STRING,    // text
    EXPR_NAME,      // text
    EXPR_FSTRING,   // items: strings and fields
    EXPR_FIELD,     // field
    EXPR_TUPLE,     // items
    EXPR_LIST,      // items
    EXPR_SET,       // items
    EXPR_DICT,      // items: pairs, and ** of other dicts
    EXPR_PAIR,      // left, right
    EXPR_COMPREHENSION,
    EXPR_STARRED,        // operand
    EXPR_DOUBLE_STARRED, // operand
    EXPR_KEYWORD,        // operand, name
    EXPR_WALRUS,         // operand, name
    EXPR_ATTRIBUTE,      // operand, name
    EXPR_UNARY,          // op, left
    EXPR_BINARY,         // op, left, right
    EXPR_CHAIN,          // op, left, right: compares the last operand of `left`, a comparison, with `right`
    EXPR_AND,            // left, right
    EXPR_OR,             // left, right
    EXPR_SUBSCRIPT,      // left, right
    EXPR_CONDITIONAL,
    EXPR_SLICE,
    EXPR_CALL,
    EXPR_LAMBDA,      // definition
    EXPR_YIELD,       // operand, which is starred in a `yield from`
    EXPR_UNSUPPORTED, // text: the error that evaluating it gives
} AstExprKind;

struct AstExpr {
    AstExprKind kind;
    Span span;
    union {
        int64_t integer;
        double real;
        const char *text;
        AstExprList items;
        Definition *definition;
        struct {
            Operator op;
            AstExpr *left, *right;
        };
        struct {
            AstExpr *operand;
            const char *name;
        };
        struct {
            AstExpr *value, *specification;
            char conversion;
        } field;
        struct {
            AstExprKind makes; // a list, a set or a dict; EXPR_TUPLE for a generator
            AstExpr *element;
            ClauseList clauses;
        } comprehension;
        struct {
            AstExpr *condition, *then, *otherwise;
        } conditional;
        struct {
            AstExpr *start, *stop, *step;
        } slice;
        struct {
            AstExpr *callee;
            AstExprList arguments;
        } call;
    };
};

// `name as alias` in an import. A name may have dots, or be "*". That of a relative import starts with dots.
typedef struct Alias {
    const char *name, *alias;
    Span span;
} Alias;
typedef LIST(Alias) AliasList;

typedef enum {
    STMT_PASS,
    STMT_BREAK,
    STMT_CONTINUE,
    STMT_EXPRESSION, // value
    STMT_RETURN,     // value, or NULL
    STMT_RAISE,      // value, or NULL
    STMT_DELETE,     // value
    STMT_GLOBAL,     // value: a tuple of names
    STMT_NONLOCAL,   // value: a tuple of names
    STMT_ASSIGN,
    STMT_AUGMENT,
    STMT_ASSERT,
    STMT_IMPORT,
    STMT_IF,       // compound
    STMT_FOR,      // compound
    STMT_WHILE,    // compound
    STMT_WITH,     // compound
    STMT_TRY,      // compound: `otherwise` has the STMT_EXCEPTs, and then the `else` block
    STMT_EXCEPT,   // compound: the target and subject may be NULL
    STMT_FINALLY,  // compound: `otherwise` is the `finally` block
    STMT_FUNCTION, // definition
    STMT_CLASS,    // definition
} StmtKind;

typedef struct Stmt {
    StmtKind kind;
    Span span; // of a compound statement, only its first line
    union {
        AstExpr *value;
        Definition *definition;
        struct {
            AstExprList targets;
            AstExpr *annotation, *value; // a field of a class may have no value
        } assign;
        struct {
            Operator op;
            AstExpr *target, *value;
        } augment;
        struct {
            AstExpr *condition, *message;
        } assertion;
        struct {
            Alias from; // with no name in a plain import
            AliasList names;
        } import;
        struct {
            AstExpr *target, *subject;
            StmtList body, otherwise;
        } compound;
    };
} Stmt;

Source *read_source(Compiler *c, const char *path);
StmtList parse_file(Compiler *c, const Source *source);
AstExpr *parse_expression(Compiler *c, Span span);

const char *block_docstring(StmtList block); // NULL if it has none
const char *first_part(Compiler *c, const char *dotted_name);
const char *span_text(Compiler *c, Span span);

// Whether a string can hold this code point, and its UTF-8.
static inline bool is_character(int64_t code) {
    return code > 0 && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
}
void add_character(Text *out, uint32_t code);
