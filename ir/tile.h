// The tile program: the IR between the tensor graph and the loop IR. A Stage computes one tensor over an iteration
// domain. A Kernel is a group of fused stages in a parallel loop over tiles. A Nest is a loop nest within one tile.
//
// build_stages() creates tensors and stages, fuse_kernels() groups the stages into kernels, schedule_kernels() gives
// each kernel its tile sizes and nests, and allocate_workspace() gives each tensor an address.
// `p` indexes the axes of a domain, `d` those of a tensor, and `k` those of a kernel, which are the tiled ones.
#pragma once

#include "ir/expr.h"

typedef struct Stage Stage;
typedef struct Kernel Kernel;
typedef struct Nest Nest;
typedef LIST(Stage *) StageList;

enum { NO_AXIS = -1 };

static inline Axes axis_to_set(int axis) {
    return axis == NO_AXIS ? 0 : AXIS(axis);
}

// The number of elements that a stage computes outside its tile along one axis, because a later stage reads them.
typedef struct Halo {
    int8_t before, after;
} Halo;

// By kernel axis: the axis of a domain or tensor that it tiles (or NO_AXIS), and the halo along it. If a later stage
// reads the axis with a stride, one point of the kernel's axis stands for 2 ^ `scale_log2` of its elements.
typedef struct Tiling {
    int8_t axis[MAX_RANK];
    Halo halo[MAX_RANK];
    int8_t scale_log2[MAX_RANK];
} Tiling;

typedef enum {
    SPACE_GLOBAL,   // the whole tensor
    SPACE_SCRATCH,  // one tile, in per-thread memory on a CPU or per-block memory on a GPU
    SPACE_REGISTER, // one element at a time
} MemorySpace;

// Row-major, except that the innermost axis may be any of them.
typedef struct Layout {
    int inner_axis;
    int padding;          // the extent of the inner axis is padded to a multiple of this
    int panel_width;      // if not 0, the inner axis is split into panels of this width, each stored contiguously
    int has_dense_panels; // a packed literal: no padding follows a panel, and a nest may read it in any order
    int batch_rank;       // the number of leading axes that are outside the panels
    // If not 0, panel p is stored in part p % stream_count, so that adjacent panels are read as distant streams.
    int stream_count;
    Axes padded_strides; // axes whose stride is one cache line more than the axes inside them need
} Layout;

struct Tensor {
    int id;
    DType dtype;
    Shape shape;
    Stage *writer; // the last stage that writes it; NULL for an input
    StageList readers;
    // If a stage with a `base` writes or overwrites it: the first of the versions that share its memory. Otherwise NULL
    Tensor *storage;
    bool is_overwritten; // it is the `base` of a stage
    bool escapes;        // it must be in global memory: a result, an update, or an input of the host
    bool is_superlinear; // it grows asymptotically faster than every argument and result, as attention scores do
    MemorySpace memory_space;
    Layout layout;
    Memory memory;   // SPACE_GLOBAL only
    Tiling tiling;   // SPACE_SCRATCH only
    Size offset;     // SPACE_SCRATCH only: the byte offset in the kernel's scratch
    Size is_present; // SPACE_SCRATCH only: 1 or 0, where the tensor has no memory. NULL stands for 1
};
typedef LIST(Tensor *) TensorList;

typedef enum {
    STAGE_MAP,     // output[store] = body
    STAGE_REDUCE,  // output[store] = body, reduced with `op` along `reduction_axes`
    STAGE_SCAN,    // output[store] = the inclusive prefix reduction of body
    STAGE_SORT,    // argsort along the last axis; body is a load of the keys
    STAGE_SCATTER, // output[store] = or += body where `predicate`; a `base` or an earlier stage initializes it
    // A NODE_CALL, or one of its buffers or outputs, which have no code and only order it. It is never fused.
    STAGE_LOOP,
} StageKind;

// Whether the iterations along a stage's `reduction_axes` must run in order.
static inline bool kind_is_sequential(StageKind kind) {
    return kind != STAGE_MAP && kind != STAGE_REDUCE;
}

// A sum of products, as C[batch, m, n] += left[batch, m, k] * right[batch, k, n].
typedef struct Contraction {
    bool reuses_loads;        // the sum has two or more loads, and each loaded value is used by several terms
    const Expr *left, *right; // NULL, and the axes are 0, unless it is a single sum of one float multiplication
    Axes batch_axes, m_axes, n_axes, k_axes;
    bool has_dot_products; // each term is a chain of OP_DOT on a packed matrix
} Contraction;

typedef enum {
    DEPENDS_ON_VALUE, // read after write: this stage's `load` reads the output of `source`
    DEPENDS_ON_READ,  // write after read: this stage overwrites what the `load` of `source` reads
    DEPENDS_ON_HOST,  // the host must check, print or read the output of `source` before this stage starts
} DependenceKind;

typedef struct Dependence {
    DependenceKind kind;
    Stage *source;
    const Expr *load;
} Dependence;

// An output-partitioned scatter of whole rows: each tile scans all the rows and applies those whose destination is in
// the tile. In a Tiling, the domain's `row_axis` then represents the output's `output_axis`.
typedef struct ScatterPartition {
    Axes row_axis; // the domain axis that enumerates the rows, as a set; 0 if not partitioned
    int output_axis;
} ScatterPartition;

// Returns the axes within one row: the parallel axes of `domain` that follow `partition.row_axis`.
Axes partition_get_row_axes(ScatterPartition partition, const Shape *domain, Axes reduction_axes);

// A sort that merges sorted runs. Its input and output are i64[rows..., runs, capacity, 2], with (key, position) pairs.
// Its domain is the input's pairs, and its body and `store` address the start of a row.
typedef struct RunMerge {
    Size length; // the keys of a row. NULL for any other stage
    Size span;   // the keys that each input run was chosen from, but for the last
    Size fan_in; // the input runs for each output run
} RunMerge;

// The operands of a NODE_CALL, and its compiled body.
typedef struct LoopCall {
    const OutlinedLoop *loop;
    TensorList arguments;
    const bool *is_buffer; // by argument
    TensorList outputs;
    struct Program *program;
    bool runs_in_one_launch;
    TensorList slots; // the parts of the body's workspace
} LoopCall;

struct Stage {
    int id; // its index in program->stages, which is in topological order
    StageKind kind;
    Span span;
    LIST(Span) spans; // of everything inlined into it
    Shape domain;
    Axes reduction_axes; // reduced, or sequential for a scan, sort or scatter
    Op op;               // OP_COUNT for a scatter that assigns
    ScatterPartition partition;
    bool spans_tiles; // a scan or a merge whose `reduction_axes` may be tiled, since the backend coordinates the tiles
    RunMerge merge;
    const Expr *body, *predicate;
    Tensor *output;
    // If not NULL, a map or a scatter writes in place: `output` is `base`, in the same memory, with the stored elements
    // replaced. A map's `store` is then any injective function of its domain.
    Tensor *base;
    struct MessageProgram *undo; // if not NULL, it restores `base` when a later check fails
    LoopCall *call;              // of a NODE_CALL, which loads all of each argument. Otherwise NULL
    Size store[MAX_RANK];
    ExprList loads;
    int cost; // issue slots per vector of domain points
    Contraction contraction;
    Axes stacked_axis;  // as a set, or 0: an axis that is never tiled, and whose loop is unrolled. See tile/stack.c
    bool is_recomputed; // a rematerialized copy of another stage
    bool is_snapshot;   // it saves elements that another stage overwrites
    LIST(Dependence) dependences;
    Kernel *kernel;
};

// ---- Kernels

typedef struct FusedStage {
    Stage *stage;
    Tiling tiling;
} FusedStage;

// A stage within a nest. Its loads of the nest's earlier outputs are replaced by the stored values.
typedef struct Statement {
    StageKind kind;
    Op op;
    Tensor *target;
    const Size *store;
    const Expr *value, *predicate;
    bool accumulates; // it reduces into the partial result that earlier tiles or passes left in `target`
} Statement;

// The loop order, vectorization and unrolling of a nest. One iteration of the body covers `vectors * lanes` points
// along `vector_axis`, times `unroll_factor` along `unroll_axis` (unroll-and-jam).
typedef struct Schedule {
    int loop_count;
    int loops[MAX_RANK]; // domain axes, outermost first; the reduction axes come last
    int vector_axis, lanes, vector_count;
    int unroll_axis, unroll_factor;
    bool transposes;  // loads that are contiguous along `unroll_axis` are transposed in registers
    Axes flattened;   // axes contiguous with `vector_axis` in every tensor, collapsed into its loop
    Axes collapsed;   // parallel axes that share the loop of `unroll_axis`, so that a block may span several rows
    Axes window_axes; // short reduction axes, whose loops are innermost and fully unrolled
    // The rows of one unrolled iteration are evenly spaced over the tile instead of adjacent.
    bool interleaves_rows;
    int rows_per_pass; // if not 0, the nest runs in passes of this many iterations of its innermost reduction loop
} Schedule;

// Restricts the loop along `axis` to indices <= (if `is_upper`) or >= `slope * i + offset`, where i is the index along
// the kernel axis `tiled_axis`. The loop covers the union of these ranges over the tile.
typedef struct LoopBound {
    int axis, tiled_axis, slope;
    bool is_upper;
    Size offset;
    Tensor *guard; // a bool[()] in memory: where it is false, the loop covers the whole axis. Or NULL
} LoopBound;

// A software prefetch of `tensor[index]`, advanced by `distance` iterations along the domain axis `axis`.
typedef struct Prefetch {
    Tensor *tensor;
    const Size *index;
    int axis;           // or NO_AXIS, to prefetch at the current point
    int distance;       // 0 means one tile size
    bool is_transposed; // each lane reads a separate row, which is contiguous along the unroll axis
    // The next register block along `axis` reads one contiguous span, and each step of this one prefetches a part of it
    bool is_next_panel;
    bool is_next_span;     // of the next tile along `axis`. Each step of the nest prefetches `distance` bytes of it
    bool hides_l3_latency; // it is worth issuing even if the launch's operands fit in L3
    bool bypasses_l1;      // the data would evict the current tile from L1
    bool is_for_store;     // it is issued only then, since larger results have nontemporal stores
} Prefetch;

// A software prefetch of all that `nest` accesses of `tensor` in one tile: contiguous spans, at even distances.
typedef struct TilePrefetch {
    const Nest *nest;
    Tensor *tensor;
    const Size *index;
    Axes span_axes, row_axes; // of the nest's domain
    int row_axis;             // the innermost of `row_axes`
    int next_axis;            // it is for the next tile along this axis, or for the current one if NO_AXIS
} TilePrefetch;

typedef enum {
    LOOP_TASK,            // the root
    LOOP_TILES,           // over the task's tiles along one of the kernel's axes
    LOOP_REDUCTION_TILES, // within a tile, over all the tiles of the kernel's reduction tile axis
    LOOP_IF_FIRST_TILE,   // runs its children in the task's first tile along `axes`
    LOOP_NEST,            // its optional child is an epilogue: a nest that reads its accumulators from registers
} LoopKind;

// A node of a kernel's loop tree.
typedef struct LoopNode {
    LoopKind kind;
    struct LoopNode *parent;
    LIST(struct LoopNode *) children;
    int axis;
    Axes axes;
    Nest *nest;
} LoopNode;

// Statements over one domain that share their loops.
struct Nest {
    LoopNode *node;
    Shape domain;
    Axes reduction_axes, stacked_axis;
    Tiling tiling;
    ScatterPartition partition; // of its scatter, if the kernel is tiled that way
    bool spans_tiles;           // as in its stage, like `merge`
    RunMerge merge;
    Tensor *scan_states; // of a scan that is tiled along its axis: where the tiles publish their totals
    LIST(Statement) statements;
    ExprList exprs; // all in `statements`, operands first. nest_analyze() sets this and `contraction`
    Contraction contraction;
    Schedule schedule; // `lanes` is 0 until it is scheduled
    LIST(LoopBound) loop_bounds;
    LIST(Prefetch) prefetches;
    LIST(TilePrefetch) tile_prefetches; // which its register blocks issue
    const struct MmaChain *chain; // on a GPU, if it starts a chain of contractions, whose other nests are its children
    const struct RegisterTile *register_tile; // on a GPU, if each thread computes a block of its results
};
typedef LIST(Nest *) NestList;

// A kernel axis is split as evenly as possible into `tile_count` tiles, in multiples of `tile_multiple`, and those are
// distributed over `chunk_count` tasks. The two counts differ only if a stage reduces along the axis. Neither depends
// on the number of threads.
typedef struct TileAxis {
    Size extent;
    double estimated_tile_size; // the cost model's optimum at the size hints
    int tile_multiple;
    Size tile_count, max_tile_size;
    bool has_no_empty_tile; // on a GPU
    Size chunk_count;
    Size chunk; // a symbol for the current task's chunk index
} TileAxis;

// Why a kernel was not fused with the kernel of `producer`, for --explain.
typedef struct FusionFailure {
    const Stage *producer;
    const char *reason;
} FusionFailure;

typedef LIST(struct PendingHostOp) PendingHostOpList;

// A tensor in global memory that a kernel accesses.
typedef struct Operand {
    Tensor *tensor;
    bool is_written;
} Operand;

struct Kernel {
    int id; // its index in program->kernels, which is in topological order
    int axis_count;
    TileAxis axes[MAX_RANK]; // axes[axis_count] may describe the axis of LOOP_REDUCTION_TILES
    LIST(FusedStage) stages; // sorted by stage id
    double cycles;           // estimated elapsed cycles, on all cores
    double serial_cycles;    // estimated cycles on one core
    double max_tile_count;   // the largest tile count at which `serial_cycles` is still near its minimum
    LIST(FusionFailure) fusion_failures;
    bool is_for_message;         // it runs only after a check has failed
    bool is_swap;                // it copies a loop variable's next value, so the host swaps their addresses instead
    bool is_in_loop_launch;      // it is planned as a part of a launch that runs a whole loop
    PendingHostOpList ops_after; // the host operations on its outputs, other than prints
    int merged_launch_count;     // the number of following kernels that share its launch

    // Kernels that differ only in their tensors form a class, and only the first of each is scheduled and lowered.
    Kernel *representative;
    LIST(Operand) operands; // one for each of the representative's `formals`

    // The schedule, which only a representative has
    TensorList formals; // the tensors in global memory that its nests access
    LoopNode *root;
    NestList nests;                        // all under `root`, in execution order
    StageList stages_before, stages_after; // run as separate kernels, to pack an operand or combine partial results
    int thread_count;                      // in each block, on a GPU
    bool has_fixed_tile_shape;             // its tiles have one shape at all run-time sizes
    bool has_resident_operands;            // on a GPU: its contractions read their operands in place, in scratch
    Size sort_bytes;                       // the scratch that its sorts need, at `sort_offset`; or NULL
    Size scratch_bytes, sort_offset;
    int64_t max_scratch_bytes; // if not 0, a bound on `scratch_bytes` that the size algebra can't prove
};
typedef LIST(Kernel *) KernelList;

// Computes the values in a check's message after the check has failed, or undoes a write. The stages are not in
// program->stages, so they are never fused. Each becomes a kernel of one tile.
typedef struct MessageProgram {
    StageList stages;
    TensorList inputs;  // the outputs of program->stages that `stages` read
    TensorList values;  // one for each MessagePiece that has a `value`
    KernelList kernels; // a check's are followed by those that undo the writes before it
} MessageProgram;

// A host operation that is not in the plan yet. It runs after `tensor` has been computed.
typedef struct PendingHostOp {
    HostOp op;
    Tensor *tensor;                  // or NULL
    int sequence;                    // prints and checks run in increasing order of this
    MessageProgram *message_program; // of a check
} PendingHostOp;

typedef struct SizeHint {
    Size symbol;
    int64_t value;
} SizeHint;
typedef LIST(SizeHint) SizeHintList;

// The parameters of one version of a multiversioned function. Each gives one LaunchPlan.
typedef struct Variant {
    Size condition;          // if not NULL, the plan is for the sizes at which this is not negative
    const char *name;        // in the names of its functions, if it has a condition
    SizeHintList hints;      // override the size hints of the graph's symbols
    bool stores_superlinear; // no tensor is marked as superlinear, so none is recomputed for that reason
    bool is_shared;          // one plan, for the lowest target that has variants, also serves the higher ones
    bool has_short_rows;     // a contraction's unroll axis may be too short to fill its register blocks
} Variant;
typedef LIST(Variant) VariantList;

typedef struct Program {
    Compiler *compiler; // a temporary arena. The plan is in the graph's
    Graph *graph;
    const char *name;
    struct Program *parent; // of a loop's body, which shares its arena. Otherwise NULL
    const LoopCall *call;   // likewise
    const Target *target;
    const struct Backend *backend;
    const struct PipelineOptions *options;
    ExprPool *exprs;
    struct KeyBuilder *key_builder; // the caches of classify_kernel()
    TensorList tensors;
    StageList stages;
    KernelList kernels;
    int hoisted_kernel_count;   // of a loop's body: its first kernels, which run once before the loop
    KernelList message_kernels; // of all the checks. Their ids follow those of `kernels`
    PendingHostOpList host_ops;
    LaunchPlan *plan;
    int dynamic_dim_count; // the greatest shape_count_dynamic_dims() of an argument or a result
    Variant variant;
    bool has_global_scratch_slot; // the plan's last slot is for scratch that doesn't fit a GPU's shared memory
    bool packs_constants;         // at compile time; false if they are too large to copy
    bool has_channels_last;       // the `layouts` pass has made the channels of its convolutions innermost
    bool updates_in_cache;        // the updated parameters are small enough to stay in L3 between calls
    bool inputs_exceed_l2;        // the parameters and constants are evicted from L2 between calls
    Map definitions;              // from each size passed to program_define() to its symbol
} Program;

Program *program_new(Graph *graph, const Target *target, Program *parent);
Program *program_get_root(Program *program);
Size program_constant(const Program *program, int64_t value);
// Returns a symbol that the host sets to `value` on entry, or `value` itself if it is constant.
Size program_define(Program *program, const char *name, Size value);

Tensor *tensor_new(Program *program, DType dtype, const Shape *shape); // row-major, in the workspace
Tensor *tensor_clone(Program *program, const Tensor *model);
void tensor_set_shape(Tensor *tensor, const Shape *shape); // and a row-major layout
double tensor_estimate_bytes(const Tensor *tensor);
bool tensors_share_memory(const Tensor *a, const Tensor *b);
// Whether the tensor is a version of a parameter that is written in place, starting from the caller's value.
static inline bool tensor_is_in_input(const Tensor *tensor) {
    return tensor->storage && !tensor->storage->writer;
}
void tensor_set_memory(Tensor *tensor, Memory memory); // and that of the earlier versions that share it
// Returns the offset of `tensor[index]`, in elements. A scratch tile starts at `tile_starts[k]`, or at 0 if NULL.
Size tensor_get_offset(const Program *program, const Kernel *kernel, const Tensor *tensor, const Size *index,
                       const Size *tile_starts);
// Returns the allocation size, including padding. For a scratch tensor, that of one tile.
// The stride of an axis other than the inner one, in a layout without panels. For -1, the elements allocated.
Size tensor_get_axis_stride(const Program *program, const Kernel *kernel, const Tensor *tensor, int axis);
Size tensor_get_bytes(const Program *program, const Kernel *kernel, const Tensor *tensor);
// Returns the stride of `tensor[index]` along `axis` of `domain`, in elements, or NULL if it is not uniform.
Size access_get_stride(const Program *program, const Kernel *kernel, const Tensor *tensor, const Size *index,
                       const Shape *domain, int axis);
Axes access_get_axes(const Tensor *tensor, const Size *index);           // of the domain, along which the index varies
int access_find_axis(const Tensor *tensor, const Size *index, int axis); // that domain `axis` indexes, or NO_AXIS
Size row_major_offset(SizePool *sizes, const Shape *shape, const Size *index);

// Creates a stage and its output, whose shape is `domain` without any reduced axes. The caller adds it to a list.
Stage *stage_new(Program *program, StageKind kind, const Shape *domain, Axes reduction_axes, const Expr *body);
// Gives a scatter its `store`, `predicate` and `reduction_axes`, from an i64 position for each axis of its output.
void scatter_set_positions(Stage *stage, const Expr *const *positions);
// Matches sums whose expressions are `exprs`. `term` is the summand if there is one sum, and otherwise NULL.
Contraction match_contraction(const Shape *domain, Axes reduction_axes, const Expr *term, ExprList exprs);
// Updates `loads`, `cost` and `contraction` from the stage's expressions.
enum { MAX_STACKED_ITEMS = 64 };
// Sets `stacked_axis`, and corrects `cost` for it. `exprs` are all those of the stage.
void stage_analyze_stack(const Program *program, Stage *stage, ExprList exprs);
void stage_analyze(Program *program, Stage *stage);
// Returns the cycles on one core, with every operand in cache.
double estimate_stage_cycles(const Program *program, const Stage *stage);
// Returns the axis of the output that domain axis `axis` indexes, or NO_AXIS.
int stage_get_output_axis(const Stage *stage, int axis);
// The parallel axes along which `load` slides a window: those that share an index with a reduction axis, as in `y +
// dy`.
Axes stage_get_window_axes(const Stage *stage, const Expr *load);

Axes shape_axes(const Shape *shape); // those whose extent is not 1
double shape_estimate_elements(const Shape *shape, Axes axes);
Size shape_elements_along(SizePool *sizes, const Shape *shape, Axes axes);
// Returns the degree of the element count along `axes`, as a polynomial in the run-time sizes.
int shape_count_dynamic_dims(const Shape *shape, Axes axes);
// Returns p if `index` is exactly the index variable of domain axis p, and otherwise NO_AXIS.
int index_get_axis(Size index);
// Returns the only position in `index`, which has `rank` entries, that varies along domain `axis`, or else NO_AXIS.
int find_varying_axis(const Size *index, int rank, int axis);

bool halo_is_empty(Halo halo);
Tiling tiling_new_empty(void);
int tiling_find_axis(const Tiling *tiling, int axis); // the kernel axis that tiles `axis`, or NO_AXIS
static inline int tiling_get_scale(const Tiling *tiling, int k) {
    return 1 << tiling->scale_log2[k];
}
Axes tiling_get_axes(const Tiling *tiling);
Axes get_kernel_axes(const Tiling *tiling, Axes domain_axes); // the kernel axes that tile `domain_axes`

Kernel *kernel_new(Program *program, Stage *stage); // with a kernel axis for each tileable axis of `stage`
const FusedStage *kernel_find_stage(const Kernel *kernel, const Stage *stage); // or NULL
// The loop that the kernel stands for, or NULL.
static inline LoopCall *kernel_get_call(const Kernel *kernel) {
    return kernel->stages.items[0].stage->call;
}
bool kernel_has_one_task(const Kernel *kernel); // at all sizes. Requires its schedule
bool kernel_has_contraction(const Kernel *kernel);
bool kernel_feeds_stack(const Kernel *kernel); // whether a stacked stage reads the result of its contraction
void kernel_keep_axes(Kernel *kernel, Axes kept);
bool kernel_writes(const Kernel *kernel, const Tensor *tensor);
// Whether nothing outside the kernel reads or writes the tensor.
bool kernel_owns_tensor(const Kernel *kernel, const Tensor *tensor);

Axes schedule_vector_axes(const Schedule *schedule); // the vector axis, and those flattened into it
Axes schedule_unroll_axes(const Schedule *schedule); // the unroll axis, and those collapsed into it
// Updates `exprs` and `contraction` after the nest's statements have changed.
void nest_analyze(const Program *program, Nest *nest);
// Applies expr_replace() to the values of the nest's statements.
void nest_replace(const Program *program, Nest *nest, Map *replacements);
TensorList nest_list_tensors(const Program *program, const Nest *nest); // those read or written, without duplicates
Axes get_accumulated_axes(const Nest *nest);                            // of the kernel, along which the nest reduces
double nest_estimate_extent(const Kernel *kernel, const Nest *nest, int axis);  // within one tile
double nest_estimate_points(const Kernel *kernel, const Nest *nest, Axes axes); // within one tile
bool loop_bound_equals(LoopBound a, LoopBound b);                               // ignores `axis` and `guard`

// ---- Loop trees. The functions that attach a node keep `kernel->nests` up to date. loop_append() may move one.

LoopNode *loop_new(const Program *program, LoopNode model);
LoopNode *loop_new_nest(const Program *program, Nest *nest); // and analyzes the nest
void loop_append(const Program *program, Kernel *kernel, LoopNode *parent, LoopNode *node);
void loop_insert_before(const Program *program, Kernel *kernel, const LoopNode *sibling, LoopNode *node);
void loop_insert_after(const Program *program, Kernel *kernel, const LoopNode *sibling, LoopNode *node);
// Returns `node` under a LOOP_IF_FIRST_TILE, or `node` itself if `axes` is 0.
LoopNode *loop_guard_first_tile(const Program *program, LoopNode *node, Axes axes);
LoopNode *nest_find_ancestor(const Nest *nest, LoopKind kind); // the nearest, or NULL
static inline bool nest_is_epilogue(const Nest *nest) {
    return nest_find_ancestor(nest, LOOP_NEST);
}

const char *stage_get_kind_name(const Stage *stage); // for kernel names and --explain
const char *kernel_get_name(const Program *program, const Kernel *kernel);
const char *tensor_get_storage_name(const Program *program, const Tensor *tensor);
void kernel_print(Text *out, const Program *program, const Kernel *kernel); // with the tensors of its nests
void program_print(Text *out, const Program *program);
void kernel_verify(const Program *program, const Kernel *kernel);
void program_verify(const Program *program);
