// Decoding PTX text.
#include "tests/cuda/simulator/ptx.h"

#include <ctype.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_TOKEN = 1024, NAME_SLOTS = 1 << 18, MOST_DEFINITIONS = 1 << 14, DEFAULT_SHARED_BYTES = 48 << 10 };

typedef struct Allocation {
    struct Allocation *next;
} Allocation;

// A register, a variable or a label.
typedef struct Name {
    const char *text;
    const Function *owner; // NULL for the module's own
    Operand operand;
} Name;

typedef struct Parser {
    const char *rest;
    int line;
    char token[LONGEST_TOKEN];
    Module *module;
    Function *function;
    Name *names;
    int name_count;
    jmp_buf on_error;
} Parser;

static void *take_memory(Module *module, size_t bytes) {
    enum { ALIGNMENT = 16 };
    Allocation *allocation = calloc(1, ALIGNMENT + bytes);
    if (!allocation)
        abort();
    allocation->next = module->allocations;
    module->allocations = allocation;
    return (char *)allocation + ALIGNMENT;
}

// Makes room for one more. The room doubles at each power of two.
static void *grown(Parser *p, void *items, int count, size_t size) {
    if (count & (count - 1))
        return items;
    void *larger = take_memory(p->module, (count ? 2 * count : 1) * size);
    return count ? memcpy(larger, items, count * size) : larger;
}

static char *copy_of(Parser *p, const char *text) {
    return memcpy(take_memory(p->module, strlen(text) + 1), text, strlen(text));
}

static _Noreturn void refuse(Parser *p, const char *what, const char *text) {
    fprintf(stderr, "simulated GPU: line %d of the PTX: %s '%s'\n", p->line, what, text);
    longjmp(p->on_error, 1);
}

// ---- Tokens

static bool is_in_word(char c) {
    return isalnum(c) || (c && strchr("_.%$", c));
}

static void advance(Parser *p) {
    while (isspace(*p->rest) || strncmp(p->rest, "//", 2) == 0) {
        p->line += *p->rest == '\n';
        p->rest += *p->rest == '/' ? strcspn(p->rest, "\n") : 1;
    }
    size_t length = 0;
    while ((is_in_word(p->rest[length]) || strncmp(p->rest + length, "::", 2) == 0) && length < LONGEST_TOKEN - 2)
        length += p->rest[length] == ':' ? 2 : 1;
    length += length == 0 && *p->rest;
    *(char *)mempcpy(p->token, p->rest, length) = '\0';
    p->rest += length;
}

static bool is(const Parser *p, const char *token) {
    return strcmp(p->token, token) == 0;
}

static bool accept(Parser *p, const char *token) {
    if (!is(p, token))
        return false;
    advance(p);
    return true;
}

static void expect(Parser *p, const char *token) {
    if (!accept(p, token))
        refuse(p, "unexpected", p->token);
}

static void skip_past(Parser *p, const char *token) {
    while (*p->token && !accept(p, token))
        advance(p);
}

// A float is written as its bits.
static uint64_t number(Parser *p) {
    bool is_negative = accept(p, "-"), is_float = p->token[0] == '0' && p->token[1] && strchr("fFdD", p->token[1]);
    if (!isdigit(*p->token))
        refuse(p, "unexpected", p->token);
    uint64_t value = is_float ? strtoull(p->token + 2, NULL, 16) : strtoull(p->token, NULL, 0);
    advance(p);
    return is_negative ? -value : value;
}

// ---- Names

static Name *slot_of(Parser *p, const Function *owner, const char *text) {
    size_t hash = (uintptr_t)owner;
    for (const char *c = text; *c; c++)
        hash = hash * 1000003 + *c;
    for (;; hash++) {
        Name *name = &p->names[hash % NAME_SLOTS];
        if (!name->text || (name->owner == owner && strcmp(name->text, text) == 0))
            return name;
    }
}

static Operand define(Parser *p, const Function *owner, const char *text, Operand operand) {
    if (++p->name_count > NAME_SLOTS / 4 * 3)
        refuse(p, "too many names at", text);
    *slot_of(p, owner, text) = (Name){copy_of(p, text), owner, operand};
    return operand;
}

// Any other name is a register, whose declaration says nothing that matters here.
static Operand look_up(Parser *p, const char *text) {
    Name *name = slot_of(p, p->function, text);
    name = name->text ? name : slot_of(p, NULL, text);
    if (name->text)
        return name->operand;
    if (*text == '%' && strchr(text, '.'))
        refuse(p, "unknown special register", text);
    return define(p, p->function, text, (Operand){p->function->register_count++, 0});
}

static bool as_type(const char *word, Type *type) {
    bool is_brain = strcmp(word, "bf16") == 0;
    if (strcmp(word, "pred") == 0)
        *type = (Type){UNSIGNED, 1};
    else if (is_brain || (*word && strchr("busf", *word) && isdigit(word[1])))
        *type = (Type){is_brain       ? BRAIN_FLOAT
                       : *word == 'f' ? FLOAT
                       : *word == 's' ? SIGNED
                                      : UNSIGNED,
                       is_brain ? 16 : (int)strtol(word + 1, NULL, 10)};
    else
        return false;
    return true;
}

// ---- Declarations

typedef struct Declaration {
    char *name;
    int element_bytes, count;
} Declaration;

static Declaration declaration(Parser *p) {
    Type type = {UNSIGNED, 8};
    while (*p->token == '.' || isdigit(*p->token)) {
        as_type(p->token + 1, &type);
        advance(p);
    }
    Declaration declared = {copy_of(p, p->token), type.bits / 8, 1};
    advance(p);
    if (accept(p, "[")) {
        declared.count = is(p, "]") ? 0 : (int)number(p);
        expect(p, "]");
    }
    return declared;
}

// Gives its bytes.
static int frame_variable(Parser *p) {
    Declaration declared = declaration(p);
    define(p, p->function, declared.name, (Operand){REGISTER_FRAME, p->function->frame_bytes});
    p->function->frame_bytes += (declared.element_bytes * declared.count + 15) & -16;
    return declared.element_bytes * declared.count;
}

static void global_variable(Parser *p) {
    Module *module = p->module;
    Declaration declared = declaration(p);
    Variable variable = {declared.name, .count = (size_t)declared.element_bytes * declared.count};
    variable.bytes = take_memory(module, variable.count);
    for (size_t at = 0; accept(p, "=") || accept(p, ","); at += declared.element_bytes) {
        accept(p, "{");
        uint64_t value = number(p);
        memcpy(variable.bytes + at, &value, declared.element_bytes);
        accept(p, "}");
    }
    expect(p, ";");
    define(p, NULL, variable.name, (Operand){REGISTER_ZERO, (uintptr_t)variable.bytes});
    module->variables = grown(p, module->variables, module->variable_count, sizeof variable);
    module->variables[module->variable_count++] = variable;
}

// ---- Instructions

static int position_in(const char *const *words, int count, const char *word) {
    for (int i = 0; i < count; i++)
        if (strcmp(words[i], word) == 0)
            return i;
    return -1;
}

static void decode_mnemonic(Parser *p, Instruction *inst) {
#define X(name) #name,
    static const char *const opcodes[] = {OPCODES(X)}, *const modifiers[] = {MODIFIERS(X)};
#undef X
    char *rest = copy_of(p, p->token);
    if (decode_async_mnemonic(rest, inst)) {
        advance(p);
        return;
    }
    int opcode = position_in(opcodes, sizeof opcodes / sizeof *opcodes, strsep(&rest, "."));
    if (opcode < 0)
        refuse(p, "unknown instruction", p->token);
    inst->opcode = opcode;
    inst->mnemonic = rest;
    while (rest && opcode != OP_griddepcontrol) {
        const char *word = strsep(&rest, ".");
        if (strcmp(word, "acquire") == 0 || strcmp(word, "release") == 0 || strcmp(word, "gpu") == 0)
            word = "volatile"; // the simulated memory is sequentially consistent
        int modifier = position_in(modifiers, sizeof modifiers / sizeof *modifiers, word);
        Type type;
        if (modifier >= 0)
            inst->modifiers |= UINT64_C(1) << modifier;
        else if (!as_type(word, &type))
            refuse(p, "unknown modifier in", p->token);
        else if (!inst->source_type.bits)
            *(inst->type.bits ? &inst->source_type : &inst->type) = type;
    }
    advance(p);
}

static Operand operand(Parser *p) {
    if (isdigit(*p->token) || is(p, "-"))
        return (Operand){REGISTER_ZERO, number(p)};
    if (!is_in_word(*p->token))
        refuse(p, "unexpected", p->token);
    Operand found = look_up(p, p->token);
    advance(p);
    if (accept(p, "+"))
        found.number += number(p);
    return found;
}

static void decode_operands(Parser *p, Instruction *inst) {
    Operand operands[MOST_OPERANDS];
    for (int depth = 0; !accept(p, ";");) {
        if (strchr("{[(}]),|", *p->token) && *p->token) {
            depth += strchr("{[(", *p->token) ? 1 : strchr("}])", *p->token) ? -1 : 0;
            if (is(p, ",") && depth == 0 && !inst->first_count)
                inst->first_count = inst->operand_count;
            advance(p);
        } else if (inst->opcode == OP_bra || (inst->opcode == OP_call && depth == 0)) {
            inst->target_name = copy_of(p, p->token);
            advance(p);
        } else if (inst->operand_count < MOST_OPERANDS) {
            operands[inst->operand_count++] = operand(p);
        } else {
            refuse(p, "too many operands at", p->token);
        }
    }
    inst->operands = memcpy(take_memory(p->module, sizeof operands[0] * inst->operand_count), operands,
                            sizeof operands[0] * inst->operand_count);
}

static void add_instruction(Parser *p, Instruction inst) {
    Function *function = p->function;
    function->instructions = grown(p, function->instructions, function->instruction_count, sizeof inst);
    function->instructions[function->instruction_count++] = inst;
}

static void instruction(Parser *p) {
    Instruction inst = {.predicate = REGISTER_TRUE, .line = p->line};
    if (accept(p, "@")) {
        inst.is_negated = accept(p, "!");
        inst.predicate = operand(p).index;
    }
    const char *mnemonic = copy_of(p, p->token);
    decode_mnemonic(p, &inst);
    decode_operands(p, &inst);
    specialize_instruction(&inst, mnemonic);
    add_instruction(p, inst);
}

// ---- Functions

static void body(Parser *p) {
    for (int depth = 1; depth > 0;) {
        if (is(p, "{") || is(p, "}")) {
            depth += is(p, "{") ? 1 : -1;
            advance(p);
        } else if (is(p, ".reg") || is(p, ".pragma")) {
            skip_past(p, ";");
        } else if (is(p, ".local") || is(p, ".param")) {
            frame_variable(p);
            expect(p, ";");
        } else if (*p->rest == ':') {
            define(p, p->function, p->token, (Operand){REGISTER_ZERO, p->function->instruction_count});
            skip_past(p, ":");
        } else {
            instruction(p);
        }
    }
    add_instruction(p, (Instruction){.opcode = OP_ret, .predicate = REGISTER_TRUE, .line = p->line});
}

static void parameters(Parser *p) {
    Function *function = p->function;
    for (bool has_list = accept(p, "("); has_list && !accept(p, ")"); accept(p, ",")) {
        function->parameters = grown(p, function->parameters, function->parameter_count, sizeof *function->parameters);
        function->parameters[function->parameter_count].offset = function->frame_bytes;
        function->parameters[function->parameter_count++].bytes = frame_variable(p);
    }
}

static void function(Parser *p, bool is_kernel) {
    if (p->module->function_count == MOST_DEFINITIONS)
        refuse(p, "too many functions at", p->token);
    Function *function = p->function = &p->module->functions[p->module->function_count++];
    *function = (Function){.is_kernel = is_kernel,
                           .most_threads = 1024,
                           .register_count = FIRST_REGISTER,
                           .most_shared_bytes = DEFAULT_SHARED_BYTES,
                           .module = p->module};
    parameters(p);
    function->name = copy_of(p, p->token);
    advance(p);
    parameters(p);
    while (*p->token && !is(p, "{") && !is(p, ";")) { // a prototype has no body
        if (accept(p, ".maxntid"))
            function->most_threads = (int)number(p);
        else
            advance(p);
    }
    if (accept(p, "{"))
        body(p);
}

static void resolve_target(Parser *p, Function *function, Instruction *inst) {
    const Name *label = slot_of(p, function, inst->target_name);
    inst->target = inst->opcode == OP_bra && label->text ? (int)label->operand.number : -1;
    for (int f = 0; inst->opcode == OP_call && f < p->module->function_count; f++)
        if (p->module->functions[f].instructions && strcmp(p->module->functions[f].name, inst->target_name) == 0)
            inst->target = f;
    if (inst->target < 0)
        refuse(p, "nothing is named", inst->target_name);
}

static void definitions(Parser *p) {
    static const char *const specials[] = {"%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x"};
    for (int index = REGISTER_THREAD; index <= REGISTER_BLOCKS; index++)
        define(p, NULL, specials[index], (Operand){index, 0});
    for (advance(p); *p->token;) {
        if (accept(p, ".entry"))
            function(p, true);
        else if (accept(p, ".func"))
            function(p, false);
        else if (is(p, ".global") || is(p, ".const"))
            global_variable(p);
        else if (is(p, ".shared")) // all of it is dynamic
            define(p, NULL, declaration(p).name, (Operand){REGISTER_ZERO, 0});
        else
            advance(p);
    }
    for (Function *f = p->module->functions; f < p->module->functions + p->module->function_count; f++)
        for (int i = 0; i < f->instruction_count; i++)
            if (f->instructions[i].target_name)
                resolve_target(p, f, &f->instructions[i]);
}

static bool parse(Parser *p) {
    if (setjmp(p->on_error))
        return false;
    definitions(p);
    return true;
}

Module *ptx_parse(const char *text) {
    Module *module = calloc(1, sizeof *module);
    if (!module)
        abort();
    module->functions = take_memory(module, MOST_DEFINITIONS * sizeof(Function));
    Parser parser = {
        .rest = text, .line = 1, .module = module, .names = take_memory(module, NAME_SLOTS * sizeof(Name))};
    if (parse(&parser))
        return module;
    ptx_free(module);
    return NULL;
}

void ptx_free(Module *module) {
    for (Allocation *allocation = module->allocations, *next; allocation; allocation = next) {
        next = allocation->next;
        free(allocation);
    }
    free(module);
}
