// The passes that map a fused kernel to thread blocks and threads, and the GPU parameters that they share.
#pragma once

#include "passes/schedule/schedule.h"
#include "runtime/cuda_abi.h"

enum {
    WARP_SIZE = 32,
    MAX_BLOCK_THREADS = 1024,           // CUDA's limit
    MAX_THREAD_LANES = 8,               // the f16 elements in ACCESS_BYTES
    MAX_UNROLL_FACTOR = 4,              // bounds code size and register use
    BLOCK_THREADS = 256,                // the thread layouts of the prelude's MMA types assume it
    ACCESS_BYTES = TDSL_CUDA_ALIGNMENT, // a thread's widest load or store
    SM_COUNT = 132,                     // an H100's. The number of partial results follows it on every GPU
    LAUNCH_CYCLES = 4000,               // estimate: about 2 microseconds
    SCAN_TILE_ELEMENTS = 4096,          // of a row of a chained scan. Its second read of them hits the L1 cache
    SORT_TILE_ELEMENTS = 2048,          // with their positions, they leave room for several blocks on an SM
    SCATTER_ROW_ELEMENTS = 128,         // that one warp of a partitioned scatter updates: 16 bytes for each thread
    FIRST_SCAN_STATE_WORD = 2,          // word 0 of a nest's `scan_states` counts the blocks that have started
};

enum { MAX_OVERLAPPED_CYCLES = 8 * LAUNCH_CYCLES }; // estimate: a longer kernel gains little from a cheaper launch

// Whether the kernel has no other nests than `nest` and its epilogue.
static inline bool is_only_nest(const Kernel *kernel, const Nest *nest) {
    return kernel->nests.count == 1 + nest->node->children.count;
}

static inline bool is_batched_matmul(const Contraction *contraction) {
    return contraction->batch_axes && __builtin_popcount(contraction->k_axes) == 1;
}

// Whether the GPU has an atomic instruction for `op` on `dtype` whose result is independent of the order.
static inline bool scatter_is_atomic(Op op, DType dtype) {
    return op != OP_COUNT && (dtype == DTYPE_I32 || dtype == DTYPE_I64);
}

// ---- Passes and hooks. backend.c lists the passes in order.

// Makes the channels of 16-bit convolutions innermost, and those of the stages between them.
void assign_gpu_layouts(Program *program);
// Copies an operand of tensor cores that can't be loaded as vectors, such as a convolution's weights, to a layout that
// can.
void pack_mma_operands(Program *program);
// Rewrites the scatters that may write an element twice, so that they run in parallel and stay deterministic.
void parallelize_scatters(Program *program);
// Lets the long scans that have few rows be tiled along their axis.
void chain_scans(Program *program);
// Rewrites each long sort as sorts of chunks, and merges.
void split_sorts(Program *program);
// Marks large static-shape intermediates as superlinear, so that they are recomputed instead of stored.
void mark_superlinear_tensors(Program *program);
void narrow_operands(Program *program);
void reuse_activations(Program *program);
void round_products(Program *program);
void merge_launches(Program *program);

void sort_in_shared_memory(Program *program, Kernel *kernel);
// Keeps the tiles that contractions pass each other in registers: see chain.h.
void fuse_contraction_chain(Program *program, Kernel *kernel);
const struct MmaChain *find_kernel_chain(const Kernel *kernel); // or NULL
void tile_reductions(Program *program, Kernel *kernel);
// Makes each contraction pass its accumulators to the next nest in registers, where that nest is their only reader.
void fuse_epilogues(Program *program, Kernel *kernel);
// Returns the load of `result` among `exprs`, if it is the only one and a map over `domain` with it can be an epilogue.
const Expr *find_epilogue_load(ExprList exprs, const Shape *domain, const Tensor *result);
// Sets each nest's schedule. Adjacent threads take adjacent vectors along the innermost loop, and each thread issues
// the loads of `unroll_factor` vectors before it computes any.
void map_to_threads(Program *program, Kernel *kernel);
// Copies to shared memory what a nest would read uncoalesced.
void transpose_in_shared_memory(Program *program, Kernel *kernel);
// Lets tensor cores read the operands of a chain of narrow contractions in place, in shared memory.
void make_operands_resident(Program *program, Kernel *kernel);
// Sets the kernel's `thread_count`, and the tile sizes and chunk counts of its axes.
void size_gpu_tiles(Program *program, Kernel *kernel);
// Gives a `register_tile` to each nest that is faster with one: see register_tiles.h.
void tile_registers(Program *program, Kernel *kernel);
// Gives each chained scan its `scan_states`, and a stage that clears them.
void allocate_scan_states(Program *program, Kernel *kernel);
// Keeps in shared memory what several nests would read from global memory.
void cache_rows(Program *program, Kernel *kernel);
// Pads the rows of scratch tensors to avoid bank conflicts. The tiles must have been sized.
void pad_shared_memory(Program *program, Kernel *kernel);

Variant choose_gpu_main_variant(const Graph *graph);
VariantList choose_gpu_small_variants(const Program *main_program);
void estimate_gpu_kernel(const Program *program, Kernel *kernel);
bool needs_gpu_initializer(const Nest *nest);
Launch *lower_gpu_launch(Program *program, KernelList kernels);
Launch *lower_gpu_loop_launch(const LoopCall *call);
extern const struct HostHooks gpu_host_hooks;

// ---- mma.c

enum { MAX_MN_TILE = 128 };             // the largest MMA block
enum { MAX_PIPELINE_BYTES = 96 << 10 }; // within TDSL_CUDA_SHARED_BYTES, and two blocks fit an H100's SM

// A contraction whose operands are copied to shared memory. In each step along K, a thread block multiplies a `block_m`
// by `block_k` tile of the left operand with a `block_k` by `block_n` tile of the right.
typedef struct MmaTile {
    Contraction contraction; // without the widening casts of operands that tensor cores take directly
    DType dtype;             // of the tiles in shared memory: f16 or bf16 if tensor cores can take them
    int block_m, block_n, block_k;
    int stage_count; // of the pipeline along K: how many tiles of each operand are in shared memory
} MmaTile;

// Returns the f16 or bf16 that `value` casts to f32, or else `value`.
const Expr *strip_widening(const Expr *value);
bool match_stage_mma(const Stage *stage, MmaTile *mma);
bool match_unsplit_mma(const Stage *stage, MmaTile *mma); // on tensor cores, with both operands in 16 bits
// Predicts whether lowering copies both operands asynchronously.
bool has_async_operands(const MmaTile *mma);
// `extents` are those of one tile, by the domain's axis. If `has_scratch`, most of shared memory is left for that.
void choose_mma_block(MmaTile *mma, const double *extents, bool has_scratch);
bool match_nest_mma(const Kernel *kernel, const Nest *nest, MmaTile *mma); // also calls choose_mma_block()
bool nest_is_mma(const Kernel *kernel, const Nest *nest);
// Whether sm_90a should try a large f32 nest as six products of bf16 terms. If so, `*split` has the tile for that.
bool match_split_mma(const Kernel *kernel, const Nest *nest, const MmaTile *mma, MmaTile *split);
bool kernel_has_mma(const Kernel *kernel);
bool uses_tensor_cores(const MmaTile *mma);
// The row stride, in elements, of a shared-memory tile for FMA instructions whose rows have `length` elements.
int get_smem_pitch(const MmaTile *mma, int length);
// The number of shared-memory tiles that hold `operand`: 3 for an f32 that is split into bf16 terms, otherwise 1.
int count_split_terms(const MmaTile *mma, const Expr *operand);
// The size of one operand tile in either layout. `block_mn` is `block_m` or `block_n`.
int get_smem_tile_bytes(const MmaTile *mma, int block_mn);
int get_mma_stage_bytes(const MmaTile *mma);
int get_mma_buffer_bytes(const MmaTile *mma);

// ---- resident_operands.c

typedef struct ResidentBlock {
    int m, n;      // it covers the tile's whole result
    int warp_rows; // the warps along M
} ResidentBlock;

int count_narrow_mmas(const Kernel *kernel); // 0 unless all its MMAs have shapes that suit resident operands
bool is_resident_operand(const Kernel *kernel, const Tensor *tensor);
int get_resident_pitch(int row_length); // an odd multiple of 16 bytes, so that ldmatrix has no bank conflicts
// These two take an MMA nest of a kernel that `has_resident_operands`.
ResidentBlock choose_resident_block(const Kernel *kernel, const Nest *nest);
bool carries_resident_accumulators(const Kernel *kernel, const Nest *nest); // from one tile to the next

// ---- shared_memory.c

void replace_in_nest(const Program *program, Nest *nest, const Expr *expr, const Expr *replacement);

// ---- channels_last.c

// Whether `index` runs through whole vectors along `axis` of the stage's domain, as `16 * group + channel` does.
bool indexes_whole_vectors(const Stage *stage, Size index, int axis);

// ---- scan.c and scatter.c

int find_chained_axis(const Kernel *kernel); // the kernel axis that tiles a scan's axis, or NO_AXIS
bool nest_is_chained_scan(const Nest *nest);
Size count_row_state_words(const Kernel *kernel); // in `scan_states`, for each row of a chained scan
int find_partition_axis(const Stage *stage);      // the domain axis that parallelize_scatters() added, or NO_AXIS
bool nest_is_partitioned_scatter(const Nest *nest);
Axes get_scatter_row_axes(const Stage *stage); // the parallel axes along which its predicate is constant
// Analyzes `stage` and appends it to the program, with the source locations of `model`.
Stage *add_stage_like(Program *program, Stage *stage, const Stage *model);

// ---- threads.c

typedef struct Access {
    const Tensor *tensor;
    const Size *index;
    bool is_store;
} Access;
typedef LIST(Access) AccessList;

AccessList collect_loads(const Program *program, ExprList exprs);
// The axis of `candidates` along which the most bytes are contiguous. NO_AXIS if `candidates` is empty.
int find_fastest_axis(const Program *program, const Kernel *kernel, const Nest *nest, AccessList accesses,
                      Axes candidates);
// The vector width: how many adjacent elements along `axis` each thread takes.
int choose_lanes(const Program *program, const Kernel *kernel, const Nest *nest, AccessList accesses, int axis);
int get_innermost_axis(const Nest *nest); // or NO_AXIS

// ---- tiles.c

enum { MAX_CARRIED_REGISTERS = 48 }; // an estimate, for all of a kernel's nests

// Whether contractions pass each other tiles of a tensor that is too large to store, such as attention's scores.
bool has_tiled_intermediates(const Kernel *kernel);
// Whether a block loops over tiles only along an axis that `nest` reduces, so that its results can stay in registers.
bool can_carry_accumulators(const Kernel *kernel, const Nest *nest);
// The size of the buffer that precedes scratch in shared memory. Any nest may use it while it runs.
int get_buffer_bytes(const Kernel *kernel);

// Whether a later stage writes to the memory of the output of `stage`: in place, or as a scatter that it initializes.
static inline bool is_output_overwritten(const Stage *stage) {
    return stage->output->storage || stage->output->writer != stage;
}
