// Python's grammar. What the language lacks becomes an EXPR_UNSUPPORTED, which is an error only if it is evaluated.

%require "3.6"
%define api.pure full
%define api.value.type union
%define api.location.type {Span}
%define api.token.prefix {TOKEN_}
%define api.header.include {"frontend/syntax/grammar.h"}
%define parse.error custom
%locations
%param {Parser *p}
%expect 0
%initial-action { (void)yynerrs; } // Bison counts errors and never reads the count, which Clang warns of

%code requires {
#include "frontend/syntax/parse.h"
}

%code provides {
int yylex(YYSTYPE *value, Span *span, Parser *p);
}

%code {
#include "support/text.h"

// An error unwinds past the parser, so its stack must be the compiler's memory.
#define YYMALLOC(bytes) allocate(p->compiler, 1, bytes)
#define YYFREE(memory) (void)(memory)
#define YYLLOC_DEFAULT(span, parts, count) \
    (span) = (Span){p->source, (count) ? YYRHSLOC(parts, 1).start : YYRHSLOC(parts, 0).end, \
                    YYRHSLOC(parts, count).end, NULL}

#define EXPR(span, KIND, ...) new_expr(p, span, (AstExpr){.kind = EXPR_##KIND, __VA_ARGS__})
#define STMT(span, KIND, ...) new_stmt(p, span, (Stmt){.kind = STMT_##KIND, __VA_ARGS__})
#define DEFINE(where, KIND, ...) \
    STMT(where, KIND, .definition = new_definition(p, (Definition){__VA_ARGS__, .span = where}))
#define UNARY(span, OP, a) EXPR(span, UNARY, .op = OPERATOR_##OP, .left = a)
#define BINARY(span, OP, a, b) EXPR(span, BINARY, .op = OPERATOR_##OP, .left = a, .right = b)
#define ASYNCHRONOUS(span) EXPR(span, UNSUPPORTED, .text = "the language has no 'async' or 'await'; use a plain function")
#define ONLY(expr) with_expr(p, (AstExprList){0}, expr)
#define FROM_TO(first, last) ((Span){p->source, (first).start, (last).end, NULL})

static void yyerror(const Span *span, Parser *p, const char *message);
}

%token <const char *> NAME "a name"
%token <AstExpr *> NUMBER "a number" STRING "a string" MATCH_STATEMENT
%token <Operator> AUGMENT
%token NEWLINE "the end of the line" INDENT "an indented block" DEDENT "the end of the block" START_EXPRESSION
%token AND AS ASSERT BREAK CLASS CONTINUE DEF DEL ELIF ELSE "'else'" FALSE FOR FROM GLOBAL IF IMPORT "'import'"
%token IN "'in'" IS LAMBDA NONE NONLOCAL NOT OR PASS RAISE RETURN TRUE WITH
%token WHILE TRY EXCEPT "'except'" FINALLY YIELD ASYNC AWAIT
%token FLOOR_DIV POW SHL SHR EQ NE LE GE ARROW WALRUS ELLIPSIS

%type <StmtList> statements line simple_statements block otherwise else_part handlers
%type <Stmt *> simple compound with_items definition decorated try_except handler
%type <AstExpr *> expressions item named test disjunction conjunction inversion comparison chain arithmetic primary atom
%type <AstExpr *> strings targets target argument subscripts subscript optional_test entry annotation fallback
%type <AstExpr *> optional_target returns yield value
%type <AstExprList> sides items optional_items target_items arguments argument_items subscript_items entries names
%type <AstExprList> decorators bases
%type <FormalList> formals formal_items lambda_formals lambda_items
%type <Formal> formal formal_head
%type <ClauseList> clauses
%type <Clause> for_clause
%type <AliasList> aliases imported
%type <Alias> alias
%type <const char *> dotted dots module
%type <Operator> comparator

%left '|'
%left '^'
%left '&'
%left SHL SHR
%left '+' '-'
%left '*' '@' '/' FLOOR_DIV '%'
%precedence '~'

%%

start
    : %empty
    | statements                   { p->program = $1; }
    | START_EXPRESSION expressions { p->expression = $2; }

comma : %empty | ','

// ---- Statements

statements
    : line
    | statements line { $$ = with_block(p, $1, $2); }

line
    : simple_statements NEWLINE
    | simple_statements ';' NEWLINE
    | compound { $$ = block_of(p, $1); }

simple_statements
    : simple                       { $$ = block_of(p, $1); }
    | simple_statements ';' simple { $$ = $1; APPEND(p->compiler, $$, $3); }

block
    : ':' simple_statements NEWLINE        { $$ = $2; }
    | ':' NEWLINE INDENT statements DEDENT { $$ = $4; }

simple
    : value       { $$ = STMT(@$, EXPRESSION, .value = $1); }
    | sides       { $$ = new_assignment(p, @$, $1); }
    | expressions ':' test fallback { $$ = STMT(@$, ASSIGN, .assign = {ONLY(checked_target(p, $1)), $3, $4}); }
    | expressions AUGMENT expressions { $$ = STMT(@$, AUGMENT, .augment = {$2, checked_target(p, $1), $3}); }
    | PASS                 { $$ = STMT(@$, PASS); }
    | BREAK                { $$ = STMT(@$, BREAK); }
    | CONTINUE             { $$ = STMT(@$, CONTINUE); }
    | RETURN               { $$ = STMT(@$, RETURN); }
    | RETURN expressions   { $$ = STMT(@$, RETURN, .value = $2); }
    | RAISE optional_test  { $$ = STMT(@$, RAISE, .value = $2); }
    | RAISE test FROM test { $$ = STMT(@$, RAISE, .value = $2); }
    | DEL targets          { $$ = STMT(@$, DELETE, .value = $2); }
    | GLOBAL names         { $$ = STMT(@$, GLOBAL, .value = EXPR(@2, TUPLE, .items = $2)); }
    | NONLOCAL names       { $$ = STMT(@$, NONLOCAL, .value = EXPR(@2, TUPLE, .items = $2)); }
    | ASSERT test          { $$ = STMT(@$, ASSERT, .assertion = {$2, NULL}); }
    | ASSERT test ',' test { $$ = STMT(@$, ASSERT, .assertion = {$2, $4}); }
    | IMPORT aliases       { $$ = STMT(@$, IMPORT, .import.names = $2); }
    | FROM module IMPORT imported { $$ = STMT(@$, IMPORT, .import = {{$2, NULL, @2}, $4}); }

sides
    : expressions '=' value { $$ = with_expr(p, ONLY($1), $3); }
    | sides '=' value       { $$ = with_expr(p, $1, $3); }

value : expressions | yield

yield
    : YIELD             { $$ = EXPR(@$, YIELD, .operand = EXPR(@$, NONE)); }
    | YIELD expressions { $$ = EXPR(@$, YIELD, .operand = $2); }
    | YIELD FROM test   { $$ = EXPR(@$, YIELD, .operand = EXPR(@3, STARRED, .operand = $3)); }

module
    : dotted
    | dots
    | dots dotted { $$ = format(p->compiler, "%s%s", $1, $2); }

dots
    : '.'           { $$ = "."; }
    | ELLIPSIS      { $$ = "..."; }
    | dots '.'      { $$ = dotted_name(p, @$, $1, ""); }
    | dots ELLIPSIS { $$ = dotted_name(p, @$, $1, ".."); }

names
    : NAME           { $$ = ONLY(EXPR(@1, NAME, .text = $1)); }
    | names ',' NAME { $$ = with_expr(p, $1, EXPR(@3, NAME, .text = $3)); }

imported
    : aliases
    | '(' aliases comma ')' { $$ = $2; }
    | '*'                   { $$ = (AliasList){0}; APPEND(p->compiler, $$, (Alias){"*", NULL, @1}); }

aliases
    : alias             { $$ = (AliasList){0}; APPEND(p->compiler, $$, $1); }
    | aliases ',' alias { $$ = $1; APPEND(p->compiler, $$, $3); }

alias
    : dotted         { $$ = (Alias){$1, NULL, @1}; }
    | dotted AS NAME { $$ = (Alias){$1, $3, @1}; }

dotted
    : NAME
    | dotted '.' NAME { $$ = dotted_name(p, @$, $1, $3); }

compound
    : IF named block else_part { $$ = STMT(FROM_TO(@1, @2), IF, .compound = {NULL, $2, $3, $4}); }
    | FOR targets IN expressions block otherwise { $$ = STMT(FROM_TO(@1, @4), FOR, .compound = {$2, $4, $5, $6}); }
    | WHILE named block otherwise { $$ = STMT(FROM_TO(@1, @2), WHILE, .compound = {NULL, $2, $3, $4}); }
    | WITH with_items { $$ = $2; }
    | try_except
    | try_except FINALLY block { $$ = STMT(@2, FINALLY, .compound = {.body = block_of(p, $1), .otherwise = $3}); }
    | TRY block FINALLY block  { $$ = STMT(@3, FINALLY, .compound = {.body = $2, .otherwise = $4}); }
    | definition
    | decorated
    | ASYNC FOR targets IN expressions block otherwise { $$ = STMT(@1, EXPRESSION, .value = ASYNCHRONOUS(@1)); }
    | ASYNC WITH with_items { $$ = STMT(@1, EXPRESSION, .value = ASYNCHRONOUS(@1)); }
    | MATCH_STATEMENT NEWLINE { $$ = STMT(@1, EXPRESSION, .value = $1); }

try_except
    : TRY block handlers otherwise { $$ = STMT(@1, TRY, .compound = {.body = $2, .otherwise = with_block(p, $3, $4)}); }

handlers
    : handler          { $$ = block_of(p, $1); }
    | handlers handler { $$ = $1; APPEND(p->compiler, $$, $2); }

handler
    : EXCEPT block                      { $$ = STMT(@1, EXCEPT, .compound.body = $2); }
    | EXCEPT test optional_target block { $$ = STMT(FROM_TO(@1, @2), EXCEPT, .compound = {$3, $2, $4, {0}}); }

else_part
    : otherwise
    | ELIF named block else_part { $$ = block_of(p, STMT(FROM_TO(@1, @2), IF, .compound = {NULL, $2, $3, $4})); }

otherwise
    : %empty     { $$ = (StmtList){0}; }
    | ELSE block { $$ = $2; }

with_items
    : test optional_target block          { $$ = STMT(@1, WITH, .compound = {$2, $1, $3, {0}}); }
    | test optional_target ',' with_items { $$ = STMT(@1, WITH, .compound = {$2, $1, block_of(p, $4), {0}}); }

optional_target
    : %empty        { $$ = NULL; }
    | AS arithmetic { $$ = checked_target(p, $2); }

// ---- Definitions

decorated : decorators definition { $$ = $2; $$->definition->decorators = $1; }

decorators
    : '@' named NEWLINE            { $$ = ONLY($2); }
    | decorators '@' named NEWLINE { $$ = with_expr(p, $1, $3); }

definition
    : DEF NAME '(' formals ')' returns block
        { $$ = DEFINE(@2, FUNCTION, $2, .formals = $4, .returns = $6, .body = $7); }
    | ASYNC DEF NAME '(' formals ')' returns block
        { $$ = DEFINE(@3, FUNCTION, $3, .formals = $5, .body = block_of(p, STMT(@1, RETURN, .value = ASYNCHRONOUS(@1)))); }
    | CLASS NAME bases block
        { $$ = DEFINE(@2, CLASS, $2, .bases = $3, .body = $4); }

returns
    : %empty     { $$ = NULL; }
    | ARROW test { $$ = $2; }

bases
    : %empty            { $$ = (AstExprList){0}; }
    | '(' arguments ')' { $$ = $2; }

formals
    : %empty { $$ = (FormalList){0}; }
    | formal_items comma

formal_items
    : formal                  { $$ = (FormalList){0}; APPEND(p->compiler, $$, $1); }
    | formal_items ',' formal { $$ = $1; APPEND(p->compiler, $$, $3); }
    | formal_items ',' '/'

formal : formal_head annotation fallback { $$ = $1; $$.annotation = $2; $$.fallback = $3; }

formal_head
    : NAME     { $$ = (Formal){FORMAL_PLAIN, $1, .span = @1}; }
    | '*'      { $$ = (Formal){FORMAL_REST, .span = @1}; }
    | '*' NAME { $$ = (Formal){FORMAL_REST, $2, .span = @2}; }
    | POW NAME { $$ = (Formal){FORMAL_KEYWORDS, $2, .span = @2}; }

annotation
    : %empty   { $$ = NULL; }
    | ':' test { $$ = $2; }

fallback
    : %empty   { $$ = NULL; }
    | '=' test { $$ = $2; }

lambda_formals
    : %empty { $$ = (FormalList){0}; }
    | lambda_items comma

lambda_items
    : formal_head fallback                  { $$ = (FormalList){0}; $1.fallback = $2; APPEND(p->compiler, $$, $1); }
    | lambda_items ',' formal_head fallback { $$ = $1; $3.fallback = $4; APPEND(p->compiler, $$, $3); }

// ---- Expressions, from the loosest to the tightest

expressions
    : item
    | item ','             { $$ = EXPR(@$, TUPLE, .items = ONLY($1)); }
    | items comma          { $$ = EXPR(@$, TUPLE, .items = $1); }

// Two or more.
items
    : item ',' item  { $$ = with_expr(p, ONLY($1), $3); }
    | items ',' item { $$ = with_expr(p, $1, $3); }

optional_items
    : %empty     { $$ = (AstExprList){0}; }
    | item comma { $$ = ONLY($1); }
    | items comma

item
    : named
    | '*' arithmetic { $$ = EXPR(@$, STARRED, .operand = $2); }

named
    : test
    | NAME WALRUS test { $$ = EXPR(@$, WALRUS, .operand = $3, .name = $1); }

test
    : disjunction
    | disjunction IF disjunction ELSE test { $$ = EXPR(@$, CONDITIONAL, .conditional = {$3, $1, $5}); }
    | LAMBDA lambda_formals ':' test       { $$ = new_lambda(p, @$, $2, $4); }

disjunction
    : conjunction
    | disjunction OR conjunction { $$ = EXPR(@$, OR, .left = $1, .right = $3); }

conjunction
    : inversion
    | conjunction AND inversion { $$ = EXPR(@$, AND, .left = $1, .right = $3); }

inversion
    : comparison
    | NOT inversion { $$ = UNARY(@$, NOT, $2); }

comparison : arithmetic | chain

chain
    : arithmetic comparator arithmetic { $$ = EXPR(@$, BINARY, .op = $2, .left = $1, .right = $3); }
    | chain comparator arithmetic      { $$ = EXPR(@$, CHAIN, .op = $2, .left = $1, .right = $3); }

comparator
    : EQ     { $$ = OPERATOR_EQ; }
    | NE     { $$ = OPERATOR_NE; }
    | '<'    { $$ = OPERATOR_LT; }
    | LE     { $$ = OPERATOR_LE; }
    | '>'    { $$ = OPERATOR_GT; }
    | GE     { $$ = OPERATOR_GE; }
    | IS     { $$ = OPERATOR_IS; }
    | IS NOT { $$ = OPERATOR_IS_NOT; }
    | IN     { $$ = OPERATOR_IN; }
    | NOT IN { $$ = OPERATOR_NOT_IN; }

arithmetic
    : primary
    | primary POW arithmetic %prec '~' { $$ = BINARY(@$, POW, $1, $3); }
    | '-' arithmetic %prec '~'         { $$ = UNARY(@$, NEGATE, $2); }
    | '+' arithmetic %prec '~'         { $$ = UNARY(@$, PLUS, $2); }
    | AWAIT primary                    { $$ = ASYNCHRONOUS(@1); }
    | '~' arithmetic                   { $$ = UNARY(@$, INVERT, $2); }
    | arithmetic '*' arithmetic        { $$ = BINARY(@$, MUL, $1, $3); }
    | arithmetic '@' arithmetic        { $$ = BINARY(@$, MATMUL, $1, $3); }
    | arithmetic '/' arithmetic        { $$ = BINARY(@$, DIV, $1, $3); }
    | arithmetic FLOOR_DIV arithmetic  { $$ = BINARY(@$, FLOOR_DIV, $1, $3); }
    | arithmetic '%' arithmetic        { $$ = BINARY(@$, MOD, $1, $3); }
    | arithmetic '+' arithmetic        { $$ = BINARY(@$, ADD, $1, $3); }
    | arithmetic '-' arithmetic        { $$ = BINARY(@$, SUB, $1, $3); }
    | arithmetic SHL arithmetic        { $$ = BINARY(@$, SHL, $1, $3); }
    | arithmetic SHR arithmetic        { $$ = BINARY(@$, SHR, $1, $3); }
    | arithmetic '&' arithmetic        { $$ = BINARY(@$, AND, $1, $3); }
    | arithmetic '^' arithmetic        { $$ = BINARY(@$, XOR, $1, $3); }
    | arithmetic '|' arithmetic        { $$ = BINARY(@$, OR, $1, $3); }

primary
    : atom
    | primary '.' NAME           { $$ = EXPR(@$, ATTRIBUTE, .operand = $1, .name = $3); }
    | primary '(' arguments ')'  { $$ = new_call(p, @$, $1, $3); }
    | primary '[' subscripts ']' { $$ = EXPR(@$, SUBSCRIPT, .left = $1, .right = $3); }

atom
    : NAME     { $$ = EXPR(@$, NAME, .text = $1); }
    | NUMBER
    | strings
    | NONE     { $$ = EXPR(@$, NONE); }
    | ELLIPSIS { $$ = EXPR(@$, ELLIPSIS); }
    | TRUE     { $$ = EXPR(@$, BOOL, .integer = 1); }
    | FALSE    { $$ = EXPR(@$, BOOL, .integer = 0); }
    | '(' ')'                { $$ = EXPR(@$, TUPLE); }
    | '(' value ')'          { $$ = $2; }
    | '(' named clauses ')'  { $$ = EXPR(@$, COMPREHENSION, .comprehension = {EXPR_TUPLE, $2, $3}); }
    | '[' optional_items ']' { $$ = EXPR(@$, LIST, .items = $2); }
    | '[' named clauses ']'  { $$ = EXPR(@$, COMPREHENSION, .comprehension = {EXPR_LIST, $2, $3}); }
    | '{' '}'                { $$ = EXPR(@$, DICT); }
    | '{' entries comma '}'  { $$ = new_braces(p, @$, $2); }
    | '{' entry clauses '}'
        { $$ = EXPR(@$, COMPREHENSION, .comprehension = {$2->kind == EXPR_PAIR ? EXPR_DICT : EXPR_SET, $2, $3}); }

strings
    : STRING
    | strings STRING { $$ = join_strings(p, $1, $2); }

entries
    : entry             { $$ = ONLY($1); }
    | entries ',' entry { $$ = with_expr(p, $1, $3); }

entry
    : item
    | test ':' test  { $$ = EXPR(@$, PAIR, .left = $1, .right = $3); }
    | POW arithmetic { $$ = EXPR(@$, DOUBLE_STARRED, .operand = $2); }

clauses
    : for_clause             { $$ = (ClauseList){0}; APPEND(p->compiler, $$, $1); }
    | clauses for_clause     { $$ = $1; APPEND(p->compiler, $$, $2); }
    | clauses IF disjunction { $$ = $1; APPEND(p->compiler, $$, (Clause){NULL, $3}); }

for_clause
    : FOR targets IN disjunction       { $$ = (Clause){$2, $4}; }
    | ASYNC FOR targets IN disjunction { $$ = (Clause){$3, ASYNCHRONOUS(@1)}; }

targets
    : target             { $$ = checked_target(p, $1); }
    | target ','         { $$ = checked_target(p, EXPR(@$, TUPLE, .items = ONLY($1))); }
    | target_items comma { $$ = checked_target(p, EXPR(@$, TUPLE, .items = $1)); }

target_items
    : target ',' target       { $$ = with_expr(p, ONLY($1), $3); }
    | target_items ',' target { $$ = with_expr(p, $1, $3); }

target
    : primary
    | '*' primary { $$ = EXPR(@$, STARRED, .operand = $2); }

arguments
    : %empty        { $$ = (AstExprList){0}; }
    | named clauses { $$ = ONLY(EXPR(@$, COMPREHENSION, .comprehension = {EXPR_TUPLE, $1, $2})); }
    | argument_items comma

argument_items
    : argument                    { $$ = ONLY($1); }
    | argument_items ',' argument { $$ = with_expr(p, $1, $3); }

argument
    : named
    | NAME '=' test { $$ = EXPR(@$, KEYWORD, .operand = $3, .name = $1); }
    | '*' test      { $$ = EXPR(@$, STARRED, .operand = $2); }
    | POW test      { $$ = EXPR(@$, DOUBLE_STARRED, .operand = $2); }

subscripts
    : subscript             { $$ = $1->kind == EXPR_STARRED ? EXPR(@$, TUPLE, .items = ONLY($1)) : $1; }
    | subscript ','         { $$ = EXPR(@$, TUPLE, .items = ONLY($1)); }
    | subscript_items comma { $$ = EXPR(@$, TUPLE, .items = $1); }

subscript_items
    : subscript ',' subscript       { $$ = with_expr(p, ONLY($1), $3); }
    | subscript_items ',' subscript { $$ = with_expr(p, $1, $3); }

subscript
    : item
    | optional_test ':' optional_test                   { $$ = EXPR(@$, SLICE, .slice = {$1, $3, NULL}); }
    | optional_test ':' optional_test ':' optional_test { $$ = EXPR(@$, SLICE, .slice = {$1, $3, $5}); }

optional_test
    : %empty { $$ = NULL; }
    | test

%%

// The parser calls this only when its stack is full.
static void yyerror(const Span *span, Parser *p, const char *message) {
    (void)message;
    fail_at(p->compiler, *span, "this is nested too deeply");
}

// Of the tokens that could come next, the one that was most likely meant.
static const char *likely_token(const yypcontext_t *context, const Parser *p) {
    const yysymbol_kind_t preferred[] = {YYSYMBOL_INDENT, YYSYMBOL_NUMBER, YYSYMBOL_NAME, YYSYMBOL_IMPORT};
    yysymbol_kind_t expected[YYNTOKENS];
    int count = yypcontext_expected_tokens(context, expected, YYNTOKENS);
    for (int choice = 0; choice < COUNT_OF(preferred); choice++)
        for (int i = 0; i < count; i++)
            if (expected[i] == preferred[choice])
                return expected[i] == YYSYMBOL_NUMBER ? "an expression" : yysymbol_name(expected[i]);
    if (p->brackets.count)
        return format(p->compiler, "a comma, or the end of the '%c' on line %d",
                      p->source->text[LAST(p->brackets).start], span_line(LAST(p->brackets)));
    return count ? yysymbol_name(expected[0]) : "the end of the line";
}

static int yyreport_syntax_error(const yypcontext_t *context, Parser *p) {
    Span span = *yypcontext_location(context);
    yysymbol_kind_t token = yypcontext_token(context);
    if (token == YYSYMBOL_INDENT)
        fail_at(p->compiler, span, "unexpected indentation");
    bool has_text = token != YYSYMBOL_NEWLINE && token != YYSYMBOL_STRING && span.end > span.start;
    const char *found = has_text ? format(p->compiler, "'%s'", span_text(p->compiler, span)) : yysymbol_name(token);
    fail_at(p->compiler, span, "expected %s, but found %s%s", likely_token(context, p), found,
            token == YYTRANSLATE('=') ? "; write '==' to compare" : "");
}

static Parser start_parser(Compiler *c, Span span) {
    const char *text = span.source->text;
    return (Parser){.compiler = c, .source = span.source, .cursor = text + span.start, .limit = text + span.end};
}

StmtList parse_file(Compiler *c, const Source *source) {
    Parser parser = start_parser(c, (Span){source, 0, source->length, NULL});
    parser.at_line_start = true;
    yyparse(&parser);
    check_jumps(&parser, parser.program, false, NULL);
    return parser.program;
}

AstExpr *parse_expression(Compiler *c, Span span) {
    Parser parser = start_parser(c, span);
    parser.is_expression = true;
    parser.queued_token = TOKEN_START_EXPRESSION;
    yyparse(&parser);
    return parser.expression;
}
