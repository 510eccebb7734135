
// ---- Warp-specialized products on sm_90a. One thread of the last warpgroup, the producer, fills a circular buffer of
// stages by TMA, and the two others, the consumers, multiply them. A block is persistent: it loops over output tiles.

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#define TMA_LAUNCH_BOUNDS __launch_bounds__
#define TENSOR_MAP_PARAMETERS
#else
#define TMA_LAUNCH_BOUNDS(...) __launch_bounds__(384, 1)
#define TENSOR_MAP_PARAMETERS , const __grid_constant__ TensorMap left_map, const __grid_constant__ TensorMap right_map
#define GET_LEFT_MAP() ((char *)&left_map)
#define GET_RIGHT_MAP() ((char *)&right_map)

struct alignas(64) TensorMap {
    u64 opaque[16];
};

#define OPERANDS_128(d, i) OPERANDS_64(d, i), OPERANDS_64(d, i + 64)
#define REGISTERS_128                                                                                                  \
    REGISTERS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, "   \
                 "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, "   \
                 "%102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "    \
                 "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
DEFINE_WGMMA(f16, 256, 128, 128, 129, 130, 131, 132, 133)
DEFINE_WGMMA(bf16, 256, 128, 128, 129, 130, 131, 132, 133)

INLINE void initialize_mbarrier(unsigned mbarrier, int arrival_count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(mbarrier), "r"(arrival_count) : "memory");
}

// One arrival for the warp.
INLINE void arrive_at_mbarrier(unsigned thread, unsigned mbarrier) {
    if (thread % 32 == 0)
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

// Waits for the phase with `parity` to complete. On a new mbarrier, parity 1 is complete already.
INLINE void wait_for_mbarrier(unsigned mbarrier, unsigned parity) {
    for (unsigned is_complete = 0; !is_complete;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(is_complete)
                     : "r"(mbarrier), "r"(parity)
                     : "memory");
}

// Copies the box at the given coordinates, innermost first, with zeros outside the tensor.
#define DEFINE_COPY_BOX(rank, coordinates, parameters, ...)                                                            \
    INLINE void copy_box(unsigned destination, const char *map, unsigned mbarrier, EXPAND parameters) {                \
        asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"             \
                     " [%0], [%1, {" coordinates "}], [%2];" ::"r"(destination),                                       \
                     "l"(map), "r"(mbarrier), __VA_ARGS__                                                              \
                     : "memory");                                                                                      \
    }
#define EXPAND(...) __VA_ARGS__
DEFINE_COPY_BOX(2, "%3, %4", (int a, int b), "r"(a), "r"(b))
DEFINE_COPY_BOX(3, "%3, %4, %5", (int a, int b, int c), "r"(a), "r"(b), "r"(c))
DEFINE_COPY_BOX(4, "%3, %4, %5, %6", (int a, int b, int c, int d), "r"(a), "r"(b), "r"(c), "r"(d))
DEFINE_COPY_BOX(5, "%3, %4, %5, %6, %7", (int a, int b, int c, int d, int e), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e))

// Renumbers row-major tiles so that they run down groups of 8 rows, and concurrent blocks share operands in L2.
INLINE i32 group_tile_rows(unsigned index, unsigned row_count, unsigned column_count) {
    unsigned first_row = index / column_count & ~7, height = min(8, row_count - first_row);
    unsigned index_in_group = index - first_row * column_count;
    return (first_row + index_in_group % height) * column_count + index_in_group / height;
}

// The product of two SwizzledTile types with 128 rows and 64 terms. With 256 columns the consumers share each tile.
// Otherwise they alternate tiles ("ping-pong"), so that one's epilogue overlaps the other's products.
//
// Shared memory has the stages, each warp's buffer for the epilogue, and the mbarriers. A `position` in the circular
// buffer is a stage's index, plus STAGE_COUNT in every other round.
template <class T, class Left, class Right> struct TmaPipeline {
    enum { N = Right::MN_EXTENT, IS_PING_PONG = N < 256, COUNT_M = IS_PING_PONG ? 2 : 1, SUM_COUNT = COUNT_M * N / 2 };
    enum { STAGES_BYTES = 192 << 10, STAGE_BYTES = (128 + N) * 128, STAGE_COUNT = STAGES_BYTES / STAGE_BYTES };
    enum { CHUNK_BYTES = 16 * 64 * 4, FULL = STAGES_BYTES + 8 * CHUNK_BYTES, EMPTY = FULL + 64, ORDER = EMPTY + 64 };

    INLINE unsigned get_stage_index(unsigned position) { return min(position, position - STAGE_COUNT); }
    INLINE char *get_stage(unsigned position) { return all_shared_memory + get_stage_index(position) * STAGE_BYTES; }
    INLINE unsigned get_mbarrier(int array, unsigned index) {
        return get_shared_address(all_shared_memory) + array + 8 * index;
    }
    INLINE i32 advance(i32 position) { return position == 2 * STAGE_COUNT - 1 ? 0 : position + 1; }

    // Returns the thread's warpgroup, which ptxas knows to be warp-uniform.
    INLINE i64 initialize(unsigned thread) {
        if (thread < STAGE_COUNT) {
            initialize_mbarrier(get_mbarrier(FULL, thread), 1);
            initialize_mbarrier(get_mbarrier(EMPTY, thread), IS_PING_PONG ? 4 : 8);
        }
        if (thread < 2)
            initialize_mbarrier(get_mbarrier(ORDER, thread), 4);
        fence_async_proxy();
        __syncthreads();
        return __shfl_sync(~0U, thread / 128, 0);
    }
    INLINE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
    INLINE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

    // Waits until the consumers have released the stage, which the next copies must fill with `byte_count` bytes.
    INLINE void acquire_stage(unsigned position, int byte_count) {
        unsigned index = get_stage_index(position);
        wait_for_mbarrier(get_mbarrier(EMPTY, index), position < STAGE_COUNT);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(get_mbarrier(FULL, index)),
                     "r"(byte_count)
                     : "memory");
    }
    template <class... Coordinates>
    INLINE void copy(unsigned position, int offset, const char *map, Coordinates... coordinates) {
        copy_box(get_shared_address(get_stage(position)) + offset, map, get_mbarrier(FULL, get_stage_index(position)),
                 coordinates...);
    }

    INLINE void pin_sums(f32 *sums) { EACH_LANE(SUM_COUNT) asm volatile("" : "+f"(sums[l])::"memory"); }

    INLINE void multiply_stage(unsigned warpgroup, f32 *sums, const char *stage) {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLLED for (int k = 0; k < 64; k += 16) EACH_LANE(COUNT_M)
            Wgmma<T, N>::template multiply<!Left::IS_K_MAJOR, !Right::IS_K_MAJOR>(
                sums + l * N / 2, Left::get_descriptor(stage, 64 * (IS_PING_PONG ? l : warpgroup), k),
                Right::get_descriptor(stage + 128 * 128, 0, k));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    // Computes the block's tile number `sequence`. A parity tells only two phases apart, so in ping-pong a consumer may
    // not wait for a stage until the other has waited for all earlier ones: the ORDER mbarriers ensure that.
    INLINE void multiply(unsigned thread, unsigned warpgroup, char *accumulators, int sequence, i64 step_count) {
        f32 *sums = (f32 *)accumulators;
        EACH_LANE(SUM_COUNT) sums[l] = 0;
        pin_sums(sums);
        unsigned position = sequence % (2U * STAGE_COUNT) * unsigned(u64(step_count) % (2 * STAGE_COUNT));
        position %= 2 * STAGE_COUNT;
        if (IS_PING_PONG) {
            wait_for_mbarrier(get_mbarrier(ORDER, warpgroup), sequence - 1 >> 1 & 1);
            __syncwarp();
        }
        unsigned previous_stage = 0;
        _Pragma("unroll 1") for (i64 step = 0; step < step_count; step++, position = advance(position)) {
            wait_for_mbarrier(get_mbarrier(FULL, get_stage_index(position)), position >= STAGE_COUNT);
            multiply_stage(warpgroup, sums, get_stage(position));
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            if (step > 0)
                arrive_at_mbarrier(thread, get_mbarrier(EMPTY, previous_stage));
            previous_stage = get_stage_index(position);
        }
        if (IS_PING_PONG)
            arrive_at_mbarrier(thread, get_mbarrier(ORDER, 1 - warpgroup));
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin_sums(sums);
        if (step_count > 0)
            arrive_at_mbarrier(thread, get_mbarrier(EMPTY, previous_stage));
    }

    // A warp passes its sums to the epilogue through shared memory, in chunks of 16 rows by 64 columns, so that each
    // thread gets whole vectors. A chunk is row-major, or column-major if IS_TRANSPOSED, and swizzled.
    INLINE i64 get_chunk_row(unsigned thread, unsigned chunk) {
        return thread / 32 % (IS_PING_PONG ? 4 : 8) * 16 + chunk / (N / 64) * 64;
    }
    INLINE i64 get_chunk_column(unsigned chunk) { return chunk % (N / 64) * 64; }

    template <bool IS_TRANSPOSED> struct Chunk {
        INLINE char *get_element(unsigned thread, unsigned index) {
            unsigned pattern = (index >> (IS_TRANSPOSED ? 5 : 6) & 3) * 8 + (index >> 5 & 1) * 4;
            return all_shared_memory + STAGES_BYTES + thread / 32 * CHUNK_BYTES + 4 * (index ^ pattern);
        }

        INLINE void store_fragment(unsigned thread, int fragment, f32 first, f32 second) {
            unsigned row = thread % 32 / 4 + fragment % 2 * 8, column = fragment / 2 * 8 + thread % 4 * 2;
            if (IS_TRANSPOSED) {
                *(f32 *)get_element(thread, 16 * column + row) = first;
                *(f32 *)get_element(thread, 16 * column + 16 + row) = second;
            } else {
                *(float2 *)get_element(thread, 64 * row + column) = {first, second};
            }
        }

        // Registers have no run-time indices, so this stores the first chunk, and moves the others down to replace it.
        INLINE void store_next(unsigned thread, char *accumulators) {
            f32 *sums = (f32 *)accumulators;
            __syncwarp();
            EACH_LANE(16) store_fragment(thread, l, sums[2 * l], sums[2 * l + 1]);
            EACH_LANE(SUM_COUNT - 32) sums[l] = sums[l + 32];
            __syncwarp();
        }

        // Returns an f32 if COUNT is 1. The swizzle separates the halves of a vector of 8.
        template <int COUNT> INLINE auto load_sums(unsigned thread, unsigned index) {
            if constexpr (COUNT == 8) {
                Lanes<f32, 4> low = load_sums<4>(thread, index), high = load_sums<4>(thread, index + 4);
                return Lanes<f32, 8>{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
            } else if constexpr (COUNT > 1) {
                return load<Lanes<f32, COUNT>>(get_element(thread, index));
            } else {
                return load<f32>(get_element(thread, index));
            }
        }
    };
};
#endif
