// The values of number and string tokens, and the fields of f-strings.
#include "frontend/syntax/parse.h"

#include "support/text.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

AstExpr *number_literal(Parser *p, Span span, int base) {
    char *digits = allocate(p->compiler, span.end - span.start + 1, 1), *end = digits;
    for (uint32_t i = span.start + (base == 0 || base == 10 ? 0 : 2); i < span.end; i++)
        if (p->source->text[i] != '_')
            *end++ = p->source->text[i];
    if (base == 0)
        return new_expr(p, span, (AstExpr){.kind = EXPR_FLOAT, .real = strtod(digits, NULL)});
    errno = 0;
    int64_t value = strtoll(digits, NULL, base);
    if (errno)
        return new_unsupported(p, span, "this integer is too large: integers have 64 bits");
    return new_expr(p, span, (AstExpr){.kind = EXPR_INT, .integer = value});
}

// The inside of a string token.
typedef struct Reader {
    Parser *parser;
    const char *text;
    uint32_t at, end;
    bool is_raw, has_fields;
} Reader;

static Span span_since(const Reader *r, uint32_t start) {
    return (Span){r->parser->source, start, r->at, NULL};
}

static char peek(const Reader *r) {
    return (char)(r->at < r->end ? r->text[r->at] : 0);
}

static bool take(Reader *r, char expected) {
    bool found = peek(r) == expected;
    r->at += found;
    return found;
}

void add_character(Text *out, uint32_t code) {
    static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
    int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    text_add(out, "%c", leads[trailing] | code >> (6 * trailing));
    while (trailing--)
        text_add(out, "%c", 0x80 | (code >> (6 * trailing) & 0x3f));
}

static void read_code(Reader *r, Text *out, uint32_t start, int base, int most_digits) {
    char digits[9] = "";
    int count = 0;
    while (count < most_digits && (base == 8 ? peek(r) >= '0' && peek(r) <= '7' : isxdigit((unsigned char)peek(r))))
        digits[count++] = r->text[r->at++];
    uint32_t code = (uint32_t)strtoul(digits, NULL, base);
    if ((base == 16 && count < most_digits) || !is_character(code))
        fail_at(r->parser->compiler, span_since(r, start), "this escape is not a character that a string can hold");
    add_character(out, code);
}

static void read_escape(Reader *r, Text *out) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    uint32_t start = r->at - 1;
    char letter = peek(r);
    const char *simple = letter ? strchr(letters, letter) : NULL;
    if (simple && take(r, letter))
        text_add_bytes(out, &meanings[simple - letters], 1);
    else if (letter >= '0' && letter <= '7')
        read_code(r, out, start, 8, 3);
    else if (take(r, 'x') || take(r, 'u') || take(r, 'U'))
        read_code(r, out, start, 16, letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
    else if (letter == 'N')
        fail_at(r->parser->compiler, span_since(r, start), "the language has no \\N escape; type the character");
    else if (!take(r, '\n'))
        text_add(out, "\\");
}

// Reads as far as the next field, or the end of the field that this is the format of.
static AstExpr *read_text(Reader *r, bool in_field) {
    Text out = {.compiler = r->parser->compiler};
    uint32_t start = r->at;
    for (char next; (next = peek(r));) {
        if (r->has_fields && (next == '{' || next == '}')) {
            if (in_field || r->text[r->at + 1] != next)
                break;
            r->at++;
        }
        r->at++;
        if (next == '\\' && !r->is_raw)
            read_escape(r, &out);
        else
            text_add_bytes(&out, &next, 1);
    }
    return new_expr(r->parser, span_since(r, start), (AstExpr){.kind = EXPR_STRING, .text = text_string(&out)});
}

static void skip_expression(Reader *r) {
    int depth = 0;
    for (char next, quote = 0; (next = peek(r)); r->at++) {
        if (quote || next == '"' || next == '\'')
            quote = (char)(!quote ? next : next == quote ? 0 : quote);
        else if (strchr("=!<>", next) && r->text[r->at + 1] == '=')
            r->at++;
        else if (depth == 0 && strchr("=!:}", next))
            return;
        else
            depth += (strchr("([{", next) != NULL) - (strchr(")]}", next) != NULL);
    }
}

static AstExpr *read_pieces(Reader *r, int depth);

static void read_field(Reader *r, AstExprList *pieces, int depth) {
    Parser *p = r->parser;
    uint32_t start = r->at;
    skip_expression(r);
    if (!peek(r) || depth > 1)
        fail_at(p->compiler, span_since(r, start - 1), "this field of the f-string is never closed");
    AstExpr field = {.kind = EXPR_FIELD, .field.value = parse_expression(p->compiler, span_since(r, start))};
    if (take(r, '=')) {
        while (take(r, ' '))
            continue;
        Span label = span_since(r, start);
        APPEND(p->compiler, *pieces,
               new_expr(p, label, (AstExpr){.kind = EXPR_STRING, .text = span_text(p->compiler, label)}));
        field.field.conversion = peek(r) == ':' ? 0 : 'r';
    }
    if (take(r, '!') && (take(r, 'r') || take(r, 's')))
        field.field.conversion = r->text[r->at - 1];
    if (take(r, ':'))
        field.field.specification = read_pieces(r, depth + 1);
    if (!take(r, '}'))
        fail_at(p->compiler, span_since(r, start - 1), "expected '}' to close this field of the f-string");
    APPEND(p->compiler, *pieces, new_expr(p, span_since(r, start - 1), field));
}

static AstExpr *read_pieces(Reader *r, int depth) {
    uint32_t start = r->at;
    AstExprList pieces = with_expr(r->parser, (AstExprList){0}, read_text(r, depth > 0));
    while (take(r, '{')) {
        read_field(r, &pieces, depth);
        pieces = with_expr(r->parser, pieces, read_text(r, depth > 0));
    }
    return new_expr(r->parser, span_since(r, start), (AstExpr){.kind = EXPR_FSTRING, .items = pieces});
}

AstExpr *string_literal(Parser *p, Span span) {
    Reader r = {.parser = p, .text = p->source->text, .at = span.start, .end = span.end};
    for (; isalpha((unsigned char)peek(&r)); r.at++) {
        r.is_raw |= tolower(peek(&r)) == 'r';
        r.has_fields |= tolower(peek(&r)) == 'f';
    }
    int quotes = r.end - r.at >= 6 && r.text[r.at + 1] == r.text[r.at] ? 3 : 1;
    r.at += quotes;
    r.end -= quotes;
    AstExpr *string = r.has_fields ? read_pieces(&r, 0) : read_text(&r, false);
    if (take(&r, '}'))
        fail_at(p->compiler, span_since(&r, r.at - 1), "write '}}' for a brace in an f-string");
    string->span = span;
    return string;
}

AstExpr *join_strings(Parser *p, AstExpr *first, AstExpr *second) {
    if (first->kind == EXPR_UNSUPPORTED || second->kind == EXPR_UNSUPPORTED)
        return first->kind == EXPR_UNSUPPORTED ? first : second;
    AstExprList pieces = first->kind == EXPR_FSTRING ? first->items : with_expr(p, (AstExprList){0}, first);
    Span span = {p->source, first->span.start, second->span.end, NULL};
    return new_expr(p, span, (AstExpr){.kind = EXPR_FSTRING, .items = with_expr(p, pieces, second)});
}
