// The values that a program has while it is evaluated, and the tables that hold them by name.
#pragma once

#include "frontend/autodiff/tape.h"
#include "frontend/syntax/tree.h"

typedef enum {
    VALUE_ABSENT, // no value: a failed lookup, or a deleted name
    VALUE_OUTER,  // in a scope only: the name is `global` or `nonlocal`
    VALUE_POISON, // in a table only: see Poison
    VALUE_NONE,
    VALUE_ELLIPSIS,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_SIZE,      // an int that depends on run-time sizes
    VALUE_CONDITION, // a bool that does: whether all of some sizes are nonnegative
    VALUE_RUNTIME,   // any other number that is known only at run time: a bool[()], i64[()] or f64[()] node
    VALUE_STRING,
    VALUE_TUPLE,
    VALUE_LIST,
    VALUE_DICT,
    VALUE_ITERATOR,
    VALUE_DTYPE,
    VALUE_TENSOR,
    VALUE_FUNCTION,
    VALUE_BUILTIN,
    VALUE_METHOD,        // a function and its first argument
    VALUE_STATIC_METHOD, // in a class: a function
    VALUE_CLASS_METHOD,  // in a class: a function
    VALUE_PROPERTY,      // in a class: a getter and perhaps a setter
    VALUE_SUPER,         // a class, and the instance or subclass whose later classes are searched
    VALUE_NAMESPACE,
    VALUE_CLASS,
    VALUE_INSTANCE,
} ValueKind;

typedef struct Value {
    ValueKind kind;
    bool is_numpy; // of a number: it is a NumPy scalar, so torch.tensor() keeps a float's 64 bits
    union {
        int64_t integer; // also a bool or a DType
        double real;
        Size size;
        const SizeList *condition;
        Node *node;
        const struct String *string;
        const struct Poison *poison;
        struct Sequence *sequence;
        struct Dict *dict;
        struct Iterator *iterator;
        struct TensorImpl *tensor;
        struct Closure *function;
        const struct Builtin *builtin;
        const struct Pair *pair;
        struct Object *object;
        struct Entry *outer;
    };
} Value;
typedef LIST(Value) ValueList;

#define ABSENT ((Value){.kind = VALUE_ABSENT})
#define NONE ((Value){.kind = VALUE_NONE})

typedef struct Pair {
    Value first, second;
} Pair;

// A value that is an error to read; or if `value` isn't ABSENT, a run-time error unless `condition` holds.
typedef struct Poison {
    const char *message;
    Value value, condition;
    int generation;
} Poison;

enum { GENERATION_FROZEN = -1 }; // see control/write_log.h. It may not be changed

typedef struct Entry {
    const char *name;
    Value value;
    int generation;     // its table's
    struct Entry *next; // the one added before
} Entry;

// A zeroed table is empty.
typedef struct Table {
    Entry *entries;
    int count, generation;
    Map *index;         // once there are many
    const char *poison; // if not NULL, the error that listing its names gives
} Table;

typedef enum { SCOPE_LOCAL, SCOPE_COMPREHENSION, SCOPE_CLASS, SCOPE_MODULE, SCOPE_BUILTINS } ScopeKind;

typedef struct Scope {
    Table names;
    struct Scope *parent;
    ScopeKind kind;
    bool
        is_global; // made while the top level ran, and not tracked by the Heap, so exported functions may not change it
    bool is_captured; // by a function, so it outlives its call
} Scope;

// A part of a string's text that stands for something to be formatted at run time.
typedef struct Hole {
    size_t start, end;
    Value number;       // or else
    Node *tensor;       // as it was when the string was made
    const char *detail; // as Print has it
    bool is_complex;    // likewise
} Hole;
typedef LIST(Hole) HoleList;

typedef struct String {
    const char *text;
    HoleList holes;
} String;

// A field of a record, or a parameter of a function.
typedef struct Field {
    const char *name;
    const struct Annotation *type;
} Field;
typedef LIST(Field) FieldList;

// A namespace, a class or an instance.
typedef struct Object {
    const char *name;
    struct Object *parent;           // an instance's class, or a class's first base
    LIST(struct Object *) ancestors; // of a class: in method resolution order
    Table attributes;
    Scope *scope;          // of a user's module, in place of `attributes`
    const char *directory; // of a package
    FieldList fields;      // of a class: its annotated names
    bool is_record;        // one of those has a shaped type
    bool is_builtin;       // only the library may change it
    bool is_global;
    bool is_frozen; // it stands for the caller's memory
} Object;

typedef struct Sequence {
    ValueList items;
    Object *subclass;   // of tuple, or the class of ranges, or NULL
    const char *poison; // if not NULL, the error that reading it gives
    int generation;
    bool has_prepended; // insert(0, item) has been called, which tells at which end an empty list grows
    bool has_segments;  // see control/lists.c
    bool is_rolled;     // a range over which a loop is never unrolled
    bool is_global;
} Sequence;

typedef struct Dict {
    ValueList keys;
    Table values;       // by a spelling of the key
    const char *poison; // likewise
    bool is_global;
} Dict;

// Which strides PyTorch gives the new tensors that an operation returns.
typedef enum {
    STRIDES_DEFAULT,     // elementwise if it is; else contiguous if no operand is permuted; else unknown
    STRIDES_ELEMENTWISE, // in the order of the operands'
    STRIDES_LIKE_INPUT,  // in the order of the first operand's
    STRIDES_CONTIGUOUS,
    STRIDES_UNKNOWN,
} StrideRule;

typedef struct Closure {
    const Definition *definition;
    Scope *closure;
    Value *defaults;      // by parameter
    FieldList parameters; // with their types, if any is shaped
    bool is_exported, is_called_by_top_level;
    bool is_operation; // it takes `out=`, and NumPy's names for keywords
    StrideRule stride_rule;
    Object *instance; // its attributes; NULL until needed
} Closure;

static inline Value bool_value(bool truth) {
    return (Value){VALUE_BOOL, .integer = truth};
}
static inline Value int_value(int64_t integer) {
    return (Value){VALUE_INT, .integer = integer};
}
static inline Value float_value(double real) {
    return (Value){VALUE_FLOAT, .real = real};
}
static inline Value dtype_value(DType dtype) {
    return (Value){VALUE_DTYPE, .integer = dtype};
}
static inline Value size_value(Size size) {
    return size_is_constant(size) ? int_value(size->constant) : (Value){VALUE_SIZE, .size = size};
}
Value string_value(Compiler *c, const char *text);
Value pair_value(Compiler *c, ValueKind kind, Value first, Value second);
ValueList copy_values(Compiler *c, ValueList values);

static inline bool is_number(Value value) {
    return value.kind >= VALUE_BOOL && value.kind <= VALUE_RUNTIME;
}
static inline bool is_constant_number(Value value) {
    return value.kind >= VALUE_BOOL && value.kind <= VALUE_FLOAT;
}
// Whether it is an int or a bool that a Size can stand for.
static inline bool is_size(Value value) {
    return is_number(value) && value.kind != VALUE_FLOAT && value.kind != VALUE_RUNTIME;
}
static inline bool is_sequence(Value value) {
    return value.kind == VALUE_TUPLE || value.kind == VALUE_LIST;
}
static inline bool is_true(Value value) {
    return value.kind == VALUE_BOOL && value.integer;
}
static inline bool is_false(Value value) {
    return value.kind == VALUE_BOOL && !value.integer;
}
// Python's `is`.
static inline bool is_same(Value a, Value b) {
    return a.kind == b.kind && a.integer == b.integer;
}
DType number_dtype(Value number); // bool, i64 or f64

Entry *table_find(const Table *table, const char *name);
Value table_get(const Table *table, const char *name);
// Adds an entry whose name the table lacks.
void table_insert(Compiler *c, Table *table, Entry *entry);
Entry *table_add(Compiler *c, Table *table, const char *name); // the entry, which is ABSENT if it is new
void table_set(Compiler *c, Table *table, const char *name, Value value);

static inline Table *object_get_table(const Object *object) {
    return object->scope ? &object->scope->names : (Table *)&object->attributes;
}
// An attribute of an object, of its class or of their ancestors, as it is stored.
Value object_get(const Object *object, const char *name);
bool object_inherits(const Object *class, const Object *ancestor);
