// Tensors as a program sees them: they share storage and are written to, which nodes never are.
//
// A base holds its storage's current value. A view reads through to its source whenever the base has changed, and a
// write through it gives the base a new value.
#pragma once

#include "frontend/eval/evaluator.h"
#include "frontend/trace/broadcast.h"

typedef enum {
    ALIAS_VIEW,     // it shares its source's history
    ALIAS_DETACHED, // it has its own, as a base does
    ALIAS_NO_GRAD,  // the same, since it was made under no_grad
    ALIAS_DATA,     // the same, from `.data`
} AliasKind;

// The axes of a dense tensor by decreasing stride, as PyTorch's `dim_order()` gives them.
typedef struct DimOrder {
    bool is_unknown; // and the tensor may not be dense
    int8_t axes[MAX_RANK];
} DimOrder;

typedef struct MayAlias MayAlias;
typedef struct MergeAliases MergeAliases;

// A write to other storage that, in PyTorch, may have changed this storage too.
typedef struct AliasHazard {
    MayAlias *pair;
    Span write;
} AliasHazard;

typedef LIST(struct TensorImpl *) TensorImplList;

typedef struct TensorImpl {
    int id;
    // The value of an f16 or bf16 tensor is f32 until it is rounded, which happens before the user sees it.
    // That of a complex tensor is real, and has one more axis: see complex.c.
    DType dtype;
    Traced value; // as of the base's `version`
    int version;

    struct TensorImpl *base;
    struct TensorImpl *source; // NULL for a base
    AliasKind alias_kind;
    const TapeEntry *source_history; // as of `version`
    const View *view;                // NULL if it shows all of its source
    const IndexMap *to_base;         // once it has been needed
    bool is_permuted;                // some view between it and its base reorders axes
    Axes optional_axes;              // see optional_axes.c

    // Of a base
    TensorImplList aliases;    // the other tensors that have this base
    const DimOrder *dim_order; // NULL if it is contiguous
    struct Batch *batch;       // the innermost vmap in progress when it was made, or NULL
    LIST(MayAlias *) may_aliases;
    LIST(AliasHazard) hazards;
    MergeAliases *merge_aliases; // see control/aliases.h; or NULL
    const char *write_error; // if not NULL, the error that a write gives: in PyTorch it could change other elements too
    bool is_data_target;     // it was assigned to a `.data`, so PyTorch's autograd doesn't notice every write to it

    const struct Constant *constant; // of a base that top-level statements made, once a function has read it
    const char *parameter;           // its name, if it is one
    bool is_bound;                   // --bind has made that parameter a constant
    bool is_written_in_grad_mode;    // see Parameter
    const char *producer_op_name;    // the operation that made it, for printing
    Object *instance;                // its attributes, and its class if that is a subclass of Tensor. NULL until needed
    bool is_state;                   // a module's or an optimizer's, so never a constant
    struct HeapTensor *heap_tensor;  // if the top-level statements left it reachable
    bool has_initial_grad;           // `grad` is as they left it
    Node *grad_condition;            // if not NULL, `grad` stands for None where this run-time bool is false
    Value shape, grad;               // ABSENT until needed
} TensorImpl;

// The shape of its node.
static inline const Shape *tensor_shape(const TensorImpl *tensor) {
    return &tensor->value.node->shape;
}
static inline int tensor_get_logical_rank(const TensorImpl *tensor) {
    return tensor_shape(tensor)->rank - dtype_is_complex(tensor->dtype);
}
static inline TensorType tensor_type(const TensorImpl *tensor) {
    return (TensorType){tensor->dtype, tensor_shape(tensor)};
}

Value tensor_value(Evaluator *e, Traced value, DType dtype);          // with new storage
Value tensor_view(Evaluator *e, TensorImpl *source, View view);       // with the same storage
Value tensor_alias(Evaluator *e, TensorImpl *source, AliasKind link); // with the same storage and shape
Value tensor_bitcast(Evaluator *e, TensorImpl *source, DType dtype);  // the same, with a dtype of the same width
// A view of a complex tensor's components, or the reverse. Unlike a bitcast, it shares the history of `source`.
Value tensor_reinterpret(Evaluator *e, TensorImpl *source, DType dtype);
Traced tensor_read(Evaluator *e, TensorImpl *tensor);
Value tensor_number(Evaluator *e, TensorImpl *tensor); // it has one element
// Stores values of the tensor's shape and dtype.
void tensor_write(Evaluator *e, TensorImpl *target, Traced values);
bool tensor_has_same_map(Evaluator *e, TensorImpl *a, TensorImpl *b); // to the same storage
// Copies what belongs to the Python object rather than to its storage.
void tensor_copy_identity(TensorImpl *tensor, const TensorImpl *source);
// Whether writing one to the other would change nothing.
bool tensor_same_elements(Evaluator *e, TensorImpl *a, TensorImpl *b);
// Makes `tensor` itself into a view that was made of it, or of anything else. Its other views stay as they are.
void tensor_rebind_in_place(Evaluator *e, TensorImpl *tensor, TensorImpl *view);
// `tensor.data = data`: gives `tensor` the storage of `data`. It keeps its history, and its views keep the old storage.
void tensor_rebind(Evaluator *e, TensorImpl *tensor, TensorImpl *data);
// Starts or ends its history.
void tensor_set_history(Evaluator *e, TensorImpl *tensor, bool requires_grad);
const IndexMap *get_map_to_base(Evaluator *e, TensorImpl *tensor);

void refresh_views(Evaluator *e); // before any of their bases becomes a constant
void round_for_user(Evaluator *e);
// Refuses a shape that could not be stored.
void check_capacity(Evaluator *e, DType dtype, const Shape *shape);

// ---- strides.c

// Sets the distance in storage along each axis. False if there are no such distances.
bool compute_strides(Evaluator *e, TensorImpl *tensor, Size *strides);
// If so, compute_strides() gives expressions of symbols that have no value.
bool has_unknown_strides(const TensorImpl *tensor);
void forget_strides(TensorImpl *base);
// The order for a new tensor of `shape` that an operation computes from `operands`.
const DimOrder *infer_dim_order(Evaluator *e, StrideRule rule, const Shape *shape, TensorImplList operands);
StrideRule expect_stride_rule(Evaluator *e, Value name);

// ---- may_alias.c

// `b` must be in no pair yet. `check` is a function without parameters.
void add_may_alias(Evaluator *e, TensorImpl *a, TensorImpl *b, Value check, bool is_identity);
// Runs the checks of the pairs in which `tensor` is `b`, and might be `a` itself in PyTorch.
void check_distinct_identity(Evaluator *e, const TensorImpl *tensor);
void move_may_aliases(const TensorImpl *from, TensorImpl *to); // after a base has been copied to another address
void record_alias_hazards(Evaluator *e, TensorImpl *base);     // at a write
void check_alias_hazards(Evaluator *e, TensorImpl *base);      // at a read

// ---- optional_axes.c. Each accepts values that are not tensors.

// Requires that no optional axis of `value` has size 1.
void require_optional_axes(Evaluator *e, Value value);
Value copy_optional_axes(Value result, Value source);            // returns `result`
Value with_optional_axes(Evaluator *e, Value tensor, Axes axes); // an alias, unless it has those already
// The optional axes of an elementwise result with `rank` axes.
Axes broadcast_optional_axes(Evaluator *e, const Value *operands, int count, int rank);
// If an operation on one tensor treats that tensor's optional axes as a batch, or reduces all its elements, replaces it
// in `arguments` by an alias that has none. Returns whether the first axis of each result is optional.
bool release_optional_axes(Evaluator *e, const Closure *operation, Scope *arguments);

// ---- operation.c

typedef struct OperationCall {
    const Closure *function;
    struct OperationCall *outer; // NULL if the user's code made the call
    StrideRule stride_rule;
    TensorImplList operands;
    TensorImpl *few_operands[4];
    bool has_optional_batch;
    int first_tensor_id, rearrangement_count; // at the start of the call
    struct FiniteCheck *finite_check;         // for --check-finite, or NULL
} OperationCall;

// `frame` has its arguments bound.
void begin_operation(Evaluator *e, OperationCall *call, Frame *frame, bool has_out);
Value end_operation(Evaluator *e, const OperationCall *call, Value result);

// ---- complex.c

Shape tensor_get_logical_shape(const TensorImpl *tensor); // as the program sees it
// Returns the function to call instead of `intrinsic`, or ABSENT.
Value find_intrinsic_overload(Evaluator *e, const Builtin *intrinsic, ValueList arguments);
// `frame` is the current call of an operation. Returns whether an overload has set its result.
bool run_operation_overload(Evaluator *e, Frame *frame);

// ---- constant.c

// The top-level tensors of a finished script can be read by other functions, unless they differ from run to run.
typedef struct Constant {
    DType dtype;
    Shape shape;
    const void *bytes; // NULL if each element is `splat`
    Scalar splat;
} Constant;
// Whether a node of the script is the same at each run, and small enough at each step to compute now.
bool is_computable(Evaluator *e, const Node *node);
Shape copy_constant_shape(const Graph *graph, const Shape *shape); // from another graph
const Constant *compute_constant(Evaluator *e, Traced value);
Node *constant_node(Evaluator *e, const Constant *constant);

// ---- The arguments of intrinsics

TensorImpl *expect_tensor(Evaluator *e, Value value); // a number becomes one
// The same, for a use that gives the same values with or without the tensor's optional axes.
TensorImpl *expect_elements(Evaluator *e, Value value);
DType expect_dtype(Evaluator *e, Value value);
Shape expect_shape(Evaluator *e, Value value);
int expect_axis(Evaluator *e, Value value, int rank);
// A tensor or a number with its values in `dtype`, held as `held`, and broadcast to `shape`.
Traced operand_as(Evaluator *e, Value value, DType dtype, DType held, const Shape *shape);
Shape common_shape(Evaluator *e, const Value *values, int count);
