// Text to tokens, with Python's rules for indentation. The source ends in a NUL and holds no other.
#include "frontend/syntax/grammar.h"

#include "support/text.h"

#include <string.h>

enum { MAX_NESTING = 200, TAB_WIDTH = 8 };

static Span span_from(const Parser *p, const char *start) {
    return (Span){p->source, (uint32_t)(start - p->source->text), (uint32_t)(p->cursor - p->source->text), NULL};
}

static Indent skip_blank_lines(Parser *p) {
    for (Indent indent = {0};; p->cursor++) {
        if (*p->cursor == '#')
            p->cursor += strcspn(p->cursor, "\n");
        if (*p->cursor == ' ')
            indent = (Indent){indent.wide + 1, indent.narrow + 1};
        else if (*p->cursor == '\t')
            indent = (Indent){(indent.wide / TAB_WIDTH + 1) * TAB_WIDTH, indent.narrow + 1};
        else if (*p->cursor == '\n' || *p->cursor == '\f')
            indent = (Indent){0};
        else
            return *p->cursor ? indent : (Indent){0};
    }
}

static Indent innermost_indent(const Parser *p) {
    return p->indents.count ? LAST(p->indents) : (Indent){0};
}

static void start_line(Parser *p) {
    Indent indent = skip_blank_lines(p), outer = innermost_indent(p);
    Span span = span_from(p, p->cursor - indent.narrow);
    p->at_line_start = false;
    if (indent.wide > outer.wide && indent.narrow > outer.narrow) {
        if (p->indents.count == MAX_NESTING)
            fail_at(p->compiler, span, "blocks are nested more than %d deep", MAX_NESTING);
        APPEND(p->compiler, p->indents, indent);
        p->queued_token = TOKEN_INDENT;
        return;
    }
    for (; indent.wide < outer.wide; outer = innermost_indent(p)) {
        p->indents.count--;
        p->pending_dedents++;
    }
    if (indent.wide == outer.wide && indent.narrow == outer.narrow)
        return;
    if (indent.wide != indent.narrow || outer.wide != outer.narrow)
        fail_at(p->compiler, span, "this indentation mixes tabs and spaces differently from the lines above");
    fail_at(p->compiler, span, "this indentation matches no enclosing block");
}

// Moves to the end of the last of the following lines that are indented more than the current block.
static void skip_indented_lines(Parser *p) {
    for (bool is_inside = true; is_inside;) {
        const char *line_end = p->cursor += strcspn(p->cursor, "\n");
        is_inside = skip_blank_lines(p).wide > innermost_indent(p).wide;
        p->cursor = is_inside ? p->cursor : line_end;
    }
}

static int open_bracket(Parser *p, Span span) {
    if (p->brackets.count == MAX_NESTING)
        fail_at(p->compiler, span, "brackets are nested more than %d deep", MAX_NESTING);
    APPEND(p->compiler, p->brackets, span);
    return p->cursor[-1];
}

static int close_bracket(Parser *p, Span span) {
    char closing = p->cursor[-1];
    if (!p->brackets.count)
        fail_at(p->compiler, span, "this '%c' closes nothing", closing);
    Span opening = p->brackets.items[--p->brackets.count];
    char opened = p->source->text[opening.start];
    if (strchr("()[]{}", opened)[1] != closing)
        fail_at(p->compiler, span, "this '%c' does not match the '%c' on line %d", closing, opened, span_line(opening));
    return closing;
}

static int end_of_text(Parser *p) {
    if (p->brackets.count)
        fail_at(p->compiler, LAST(p->brackets), "this '%c' is never closed", p->source->text[LAST(p->brackets).start]);
    if (p->is_expression)
        return TOKEN_YYEOF;
    p->at_line_start = true;
    return TOKEN_NEWLINE;
}

static int augment(YYSTYPE *value, Operator op) {
    value->TOKEN_AUGMENT = op;
    return TOKEN_AUGMENT;
}

static int number(Parser *p, YYSTYPE *value, Span span, int base) {
    value->TOKEN_NUMBER = number_literal(p, span, base);
    return TOKEN_NUMBER;
}

#define SPAN span_from(p, *start)
#define REFUSE(...) fail_at(p->compiler, SPAN, __VA_ARGS__)

static int scan(Parser *p, YYSTYPE *value, const char **start) {
    const char *marker = NULL;
    for (;;) {
        *start = p->cursor;
        if (p->cursor >= p->limit)
            return end_of_text(p);
        /*!re2c
        re2c:api:style = free-form;
        re2c:define:YYCTYPE = "unsigned char";
        re2c:define:YYCURSOR = "p->cursor";
        re2c:define:YYMARKER = marker;
        re2c:yyfill:enable = 0;
        re2c:encoding:utf8 = 1;

        letter = [a-zA-Z_\u00b5\u00c0-\u1fff\u2100-\u214f\u3040-\ud7ff] \ [\u00d7\u00f7];
        name = letter (letter | [0-9])*;
        digits = [0-9] ("_"? [0-9])*;
        exponent = 'e' [+-]? digits;
        float = (digits "." digits? | "." digits) exponent? | digits exponent;

        escape = "\\" [^\x00];
        in_double = [^"\\\x00] | escape;
        in_single = [^'\\\x00] | escape;
        string = ["] ([^"\\\n\x00] | escape)* ["] | ['] ([^'\\\n\x00] | escape)* [']
               | ["]{3} (["]{0,2} in_double)* ["]{3} | [']{3} ([']{0,2} in_single)* [']{3};
        prefix = ('r' | 'u' | 'f' | 'rf' | 'fr')?;

        [ \t\f]+ | "#" [^\n\x00]* | "\\\n" { continue; }
        "\n" {
            if (p->brackets.count || p->is_expression)
                continue;
            p->at_line_start = true;
            return TOKEN_NEWLINE;
        }

        "and"      { return TOKEN_AND; }
        "as"       { return TOKEN_AS; }
        "assert"   { return TOKEN_ASSERT; }
        "break"    { return TOKEN_BREAK; }
        "class"    { return TOKEN_CLASS; }
        "continue" { return TOKEN_CONTINUE; }
        "def"      { return TOKEN_DEF; }
        "del"      { return TOKEN_DEL; }
        "elif"     { return TOKEN_ELIF; }
        "else"     { return TOKEN_ELSE; }
        "False"    { return TOKEN_FALSE; }
        "for"      { return TOKEN_FOR; }
        "from"     { return TOKEN_FROM; }
        "global"   { return TOKEN_GLOBAL; }
        "if"       { return TOKEN_IF; }
        "import"   { return TOKEN_IMPORT; }
        "in"       { return TOKEN_IN; }
        "is"       { return TOKEN_IS; }
        "lambda"   { return TOKEN_LAMBDA; }
        "None"     { return TOKEN_NONE; }
        "nonlocal" { return TOKEN_NONLOCAL; }
        "not"      { return TOKEN_NOT; }
        "or"       { return TOKEN_OR; }
        "pass"     { return TOKEN_PASS; }
        "raise"    { return TOKEN_RAISE; }
        "return"   { return TOKEN_RETURN; }
        "True"     { return TOKEN_TRUE; }
        "with"     { return TOKEN_WITH; }
        "async"    { return TOKEN_ASYNC; }
        "await"    { return TOKEN_AWAIT; }
        "except"   { return TOKEN_EXCEPT; }
        "finally"  { return TOKEN_FINALLY; }
        "try"      { return TOKEN_TRY; }
        "while"    { return TOKEN_WHILE; }
        "yield"    { return TOKEN_YIELD; }

        line_end = [ \t]* ("#" [^\n\x00]*)? "\n";
        "match " [^=\n\x00] [^\n\x00]* ":" line_end+ [ \t]+ "case " {
            value->TOKEN_MATCH_STATEMENT = new_unsupported(p, SPAN, "the language has no 'match'; use 'if' and 'elif'");
            skip_indented_lines(p);
            return TOKEN_MATCH_STATEMENT;
        }
        ('b' | 'br' | 'rb') string {
            value->TOKEN_STRING = new_unsupported(p, SPAN, "the language has no bytes; use a string or a u8 tensor");
            return TOKEN_STRING;
        }
        (digits | float) 'j' {
            value->TOKEN_NUMBER = number_literal(p, SPAN, 0);
            value->TOKEN_NUMBER->kind = EXPR_IMAGINARY;
            return TOKEN_NUMBER;
        }

        name { value->TOKEN_NAME = span_text(p->compiler, SPAN); return TOKEN_NAME; }
        prefix string { value->TOKEN_STRING = string_literal(p, SPAN); return TOKEN_STRING; }
        float                    { return number(p, value, SPAN, 0); }
        [1-9] ("_"? [0-9])* | "0"+ { return number(p, value, SPAN, 10); }
        '0x' ("_"? [0-9a-fA-F])+ { return number(p, value, SPAN, 16); }
        '0o' ("_"? [0-7])+       { return number(p, value, SPAN, 8); }
        '0b' ("_"? [01])+        { return number(p, value, SPAN, 2); }

        "+="  { return augment(value, OPERATOR_ADD); }
        "-="  { return augment(value, OPERATOR_SUB); }
        "*="  { return augment(value, OPERATOR_MUL); }
        "@="  { return augment(value, OPERATOR_MATMUL); }
        "/="  { return augment(value, OPERATOR_DIV); }
        "//=" { return augment(value, OPERATOR_FLOOR_DIV); }
        "%="  { return augment(value, OPERATOR_MOD); }
        "**=" { return augment(value, OPERATOR_POW); }
        "&="  { return augment(value, OPERATOR_AND); }
        "|="  { return augment(value, OPERATOR_OR); }
        "^="  { return augment(value, OPERATOR_XOR); }
        "<<=" { return augment(value, OPERATOR_SHL); }
        ">>=" { return augment(value, OPERATOR_SHR); }
        "//"  { return TOKEN_FLOOR_DIV; }
        "**"  { return TOKEN_POW; }
        "<<"  { return TOKEN_SHL; }
        ">>"  { return TOKEN_SHR; }
        "=="  { return TOKEN_EQ; }
        "!="  { return TOKEN_NE; }
        "<="  { return TOKEN_LE; }
        ">="  { return TOKEN_GE; }
        "->"  { return TOKEN_ARROW; }
        ":="  { return TOKEN_WALRUS; }
        "..." { return TOKEN_ELLIPSIS; }
        [-+*@/%&|^~<>=.,:;] { return **start; }
        [([{] { return open_bracket(p, SPAN); }
        [)\]}] { return close_bracket(p, SPAN); }

        prefix (["'] | ["]{3} | [']{3}) { REFUSE("this string is never closed"); }
        digits { REFUSE("an integer cannot start with 0; write 0o for octal"); }
        ">>>" | "In [" [0-9 ]+ "]:" { REFUSE("this is an interpreter's prompt; remove the prompts and the output"); }
        "\x1b" { REFUSE("this is a terminal's colour code; copy the text without colours"); }
        "```" { REFUSE("this is a Markdown code fence; remove it"); }
        "&&" | "||" | "!" { REFUSE("write 'and', 'or' and 'not', or for tensors &, | and ~"); }
        "\\" { REFUSE("a backslash that continues a line must be its last character"); }
        [\u2018-\u201f] { REFUSE("this is a curly quote; use a straight one"); }
        [\u00a0\u202f] { REFUSE("this is a non-breaking space; use a plain space"); }
        [\u2000-\u200f\u2060\u3000\ufeff] { REFUSE("this is an invisible or unusual space; use a plain one"); }
        [\u2010-\u2015\u2212] { REFUSE("this is a typographic dash; use '-'"); }
        [\x00-\x1f\x7f] { REFUSE("unexpected control character 0x%02x", **start); }
        [^] { REFUSE("unexpected character '%s'", span_text(p->compiler, SPAN)); }
        * { REFUSE("this is not UTF-8"); }
        */
    }
}

int yylex(YYSTYPE *value, Span *span, Parser *p) {
    bool was_at_line_start = p->at_line_start;
    if (p->at_line_start)
        start_line(p);
    const char *start = p->cursor;
    int token = p->queued_token;
    if (token) {
        p->queued_token = 0;
    } else if (p->pending_dedents) {
        p->pending_dedents--;
        token = TOKEN_DEDENT;
        p->at_line_start = !p->pending_dedents && p->cursor == p->limit;
    } else {
        token = was_at_line_start && p->cursor == p->limit ? TOKEN_YYEOF : scan(p, value, &start);
    }
    *span = span_from(p, start);
    return token;
}
