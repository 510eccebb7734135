
// ---- Asynchronous copies from global to shared memory. A thread's copies complete in the groups that it commits.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
enum { HAS_WGMMA = true };
#else
enum { HAS_WGMMA = false };
#endif

INLINE bool is_sm_90a() {
    return HAS_WGMMA;
}

INLINE unsigned get_shared_address(const char *pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

// Copies 16 aligned bytes, or writes zeros and reads nothing if `in_bounds` is false.
INLINE void copy_async(char *destination, const char *source, bool in_bounds) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(get_shared_address(destination)), "l"(source),
                 "r"(in_bounds ? 16 : 0)
                 : "memory");
}

// Copies eight 16-bit elements, through registers if `source` is misaligned or `mask` is not all true.
template <class Mask> INLINE void copy_lanes_async(char *destination, const char *source, Mask mask) {
    if (can_access_vector<i16, 8>(source, mask)) {
        copy_async(destination, source, true);
        return;
    }
    Lanes<i16, 8> value;
    LANES_8(value[l] = load<i16>(source + 2 * l, get_mask_lane(mask, l)));
    store(destination, value);
}

INLINE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int MAX_PENDING_GROUPS> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(MAX_PENDING_GROUPS) : "memory");
}

// wgmma reads shared memory through the async proxy. It sees a thread's writes after this fence and then a barrier.
INLINE void fence_async_proxy() {
    if (HAS_WGMMA)
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Tensor cores

// A tile of 16-bit elements in shared memory, aligned to 1024 bytes. Its rows run along K if IS_K_MAJOR, and otherwise
// along M or N. They are cut into panels of up to 128 bytes, within which the 16-byte chunks are swizzled. That is a
// canonical layout of wgmma, and has no bank conflicts for cp.async or ldmatrix.
template <int MN, int K, bool K_MAJOR> struct SwizzledTile {
    enum { MN_EXTENT = MN, K_EXTENT = K, IS_K_MAJOR = K_MAJOR };
    enum { ROW_COUNT = K_MAJOR ? MN : K, ROW_LENGTH = K_MAJOR ? K : MN };
    enum { PANEL_LENGTH = ROW_LENGTH < 64 ? ROW_LENGTH : 64, ROW_BYTES = 2 * PANEL_LENGTH };
    enum { PANEL_BYTES = ROW_COUNT * ROW_BYTES };

    INLINE unsigned get_unswizzled_offset(unsigned mn, unsigned k) {
        unsigned row = K_MAJOR ? mn : k, column = K_MAJOR ? k : mn;
        return column / PANEL_LENGTH * PANEL_BYTES + row * ROW_BYTES + column % PANEL_LENGTH * 2;
    }

    // Loads four 8x8 matrices. Each group of eight threads gives the first element, (`mn`, `k`), of one.
    INLINE Lanes<unsigned, 4> load_matrices(unsigned thread, const char *tile, unsigned mn, unsigned k) {
        unsigned offset =
            K_MAJOR ? get_unswizzled_offset(mn + thread % 8, k) : get_unswizzled_offset(mn, k + thread % 8);
        unsigned address = get_shared_address(tile) + (offset ^ offset >> 3 & ROW_BYTES - 16);
        Lanes<unsigned, 4> r;
#define LDMATRIX(form)                                                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 {%0, %1, %2, %3}, [%4];"                              \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                                      \
                 : "r"(address)                                                                                        \
                 : "memory")
        if (K_MAJOR)
            LDMATRIX("x4");
        else
            LDMATRIX("x4.trans");
        return r;
    }

    // The wgmma operand that starts at (`mn`, `k`). In units of 16 bytes, bit 0 has the address, bit 16 the distance
    // between panels, which K-major layouts ignore, and bit 32 that between groups of 8 rows. Bit 62 has the swizzle.
    INLINE u64 get_descriptor(const char *tile, unsigned mn, unsigned k) {
        u64 leading_offset = K_MAJOR ? 1 : PANEL_BYTES / 16, stride_offset = 8 * ROW_BYTES / 16;
        u64 swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
        unsigned start = (get_shared_address(tile) & 0x3FFFF) / 16 + get_unswizzled_offset(mn, k) / 16;
        return start | leading_offset << 16 | stride_offset << 32 | swizzle << 62;
    }
};

#define OPERANDS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define OPERANDS_8(d, i) OPERANDS_4(d, i), OPERANDS_4(d, i + 4)
#define OPERANDS_16(d, i) OPERANDS_8(d, i), OPERANDS_8(d, i + 8)
#define OPERANDS_32(d, i) OPERANDS_16(d, i), OPERANDS_16(d, i + 16)
#define OPERANDS_64(d, i) OPERANDS_32(d, i), OPERANDS_32(d, i + 32)
#define REGISTERS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define REGISTERS_16 REGISTERS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_32 REGISTERS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_64                                                                                                   \
    REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, "   \
                 "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// d += a * b, for a warpgroup's 64 by N tile. `a` is a descriptor, or a fragment in registers as for mma.sync. The
// operands that follow the `count` accumulators have the numbers `p0` to `p5`.
template <class T, int N> struct Wgmma;
#define WGMMA_PREFIX(type, n, count)                                                                                   \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type "." #type " {" REGISTERS_##count "}, "
#define DEFINE_WGMMA(type, n, count, p0, p1, p2, p3, p4, p5)                                                           \
    template <> struct Wgmma<type, n> {                                                                                \
        template <int TRANSPOSE_A, int TRANSPOSE_B> INLINE void multiply(f32 *d, u64 a, u64 b) {                       \
            asm volatile(WGMMA_PREFIX(type, n, count) "%" #p0 ", %" #p1 ", 1, 1, 1, %" #p2 ", %" #p3 ";"               \
                         : OPERANDS_##count(d, 0)                                                                      \
                         : "l"(a), "l"(b), "n"(TRANSPOSE_A), "n"(TRANSPOSE_B));                                        \
        }                                                                                                              \
        template <int TRANSPOSE_B> INLINE void multiply(f32 *d, const unsigned *a, u64 b) {                            \
            asm volatile(WGMMA_PREFIX(type, n, count) "{%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4                \
                                                      ", 1, 1, 1, %" #p5 ";"                                           \
                         : OPERANDS_##count(d, 0)                                                                      \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSE_B));                      \
        }                                                                                                              \
    };
#define DEFINE_INSTRUCTIONS(type)                                                                                      \
    INLINE void mma(type, f32 *d, const unsigned *a, const unsigned *b) {                                              \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32"                                            \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                         \
            : OPERANDS_4(d, 0)                                                                                         \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                       \
    }                                                                                                                  \
    DEFINE_WGMMA(type, 16, 8, 8, 9, 10, 11, 12, 13)                                                                    \
    DEFINE_WGMMA(type, 32, 16, 16, 17, 18, 19, 20, 21)                                                                 \
    DEFINE_WGMMA(type, 64, 32, 32, 33, 34, 35, 36, 37)                                                                 \
    DEFINE_WGMMA(type, 128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_INSTRUCTIONS(f16)
DEFINE_INSTRUCTIONS(bf16)

// The product of two SwizzledTile types by eight warps, with f32 accumulators. Each warp has COUNT_M by COUNT_N
// instruction tiles of 16 by 8, and WARPS_M warps are stacked along M.
template <class T, class Left, class Right, int WARPS_M> struct MmaSync {
    enum { COUNT_M = Left::MN_EXTENT / WARPS_M / 16, COUNT_N = Right::MN_EXTENT * WARPS_M / 64 };
    INLINE unsigned get_warp_row(unsigned thread) { return thread / 32 % WARPS_M * COUNT_M * 16; }
    INLINE unsigned get_warp_column(unsigned thread) { return thread / 32 / WARPS_M * COUNT_N * 8; }
    INLINE i64 get_fragment_row(unsigned thread, int fragment) {
        return get_warp_row(thread) + fragment / 2 / COUNT_N * 16 + fragment % 2 * 8 + thread % 32 / 4;
    }
    INLINE i64 get_fragment_column(unsigned thread, int fragment) {
        return get_warp_column(thread) / 2 + fragment / 2 % COUNT_N * 4 + thread % 4;
    }

    INLINE void clear(char *acc) { EACH_LANE(COUNT_M * COUNT_N * 4)((f32 *)acc)[l] = 0; }

    // One load gives two tiles of the right operand. If COUNT_N is 1, they are the same one.
    INLINE void multiply_step(unsigned thread, f32 *sums, const unsigned *a, const char *right, int k) {
        UNROLLED for (int j = 0; j < COUNT_N; j += 2) {
            unsigned n = get_warp_column(thread) + j * 8 + (COUNT_N > 1 ? thread / 16 % 2 * 8 : 0);
            Lanes<unsigned, 4> b = Right::load_matrices(thread, right, n, k + thread / 8 % 2 * 8);
            EACH_LANE(COUNT_M) {
                mma(T(), sums + 4 * (l * COUNT_N + j), a + 4 * l, &b[0]);
                if (COUNT_N > 1)
                    mma(T(), sums + 4 * (l * COUNT_N + j + 1), a + 4 * l, &b[2]);
            }
        }
    }

    INLINE void multiply(unsigned thread, char *acc, const char *left, const char *right) {
        UNROLLED for (int k = 0; k < Left::K_EXTENT; k += 16) {
            unsigned a[4 * COUNT_M];
            UNROLLED for (int i = 0; i < COUNT_M; i++) {
                unsigned m = get_warp_row(thread) + i * 16 + thread / 8 % 2 * 8;
                Lanes<unsigned, 4> fragment = Left::load_matrices(thread, left, m, k + thread / 16 % 2 * 8);
                EACH_LANE(4) a[4 * i + l] = fragment[l];
            }
            multiply_step(thread, (f32 *)acc, a, right, k);
        }
    }

    // `left` has 16-bit elements in the order of the accumulators of a product whose warps have 16 whole rows each.
    INLINE void multiply_fragments(unsigned thread, char *acc, char *left, const char *right) {
        UNROLLED for (int k = 0; k < Right::K_EXTENT; k += 16)
            multiply_step(thread, (f32 *)acc, (unsigned *)left + k / 4, right, k);
    }

    INLINE void wait(char *) {}
};

// A row-major matrix of 16-bit elements in shared memory, as an operand with MN rows or columns. Reads beyond its
// extents repeat its edge.
template <int MN, bool K_MAJOR, int ROW_COUNT, int ROW_LENGTH, int PITCH> struct PaddedTile {
    enum { MN_EXTENT = MN, K_EXTENT = K_MAJOR ? ROW_LENGTH : ROW_COUNT, PADDED_K = (K_EXTENT + 15) / 16 * 16 };

    INLINE Lanes<unsigned, 4> load_matrices(unsigned thread, const char *tile, unsigned mn, unsigned k) {
        unsigned row = (K_MAJOR ? mn : k) + thread % 8, column = K_MAJOR ? k : mn;
        if (ROW_COUNT < (K_MAJOR ? MN : PADDED_K))
            row = min(row, ROW_COUNT - 1U);
        if (ROW_LENGTH < (K_MAJOR ? PADDED_K : MN))
            column = min(column, (ROW_LENGTH - 1U) / 8 * 8);
        unsigned address = get_shared_address(tile) + 2 * (row * PITCH + column);
        Lanes<unsigned, 4> r;
        if (K_MAJOR)
            LDMATRIX("x4");
        else
            LDMATRIX("x4.trans");
        return r;
    }
};

// MmaSync for two PaddedTile types, of which only the first `k_count` terms are valid.
template <class T, class Left, class Right, int WARPS_M> struct MmaResident : MmaSync<T, Left, Right, WARPS_M> {
    typedef MmaSync<T, Left, Right, WARPS_M> Base;
    // Keeps those of the thread's two adjacent terms, in a matrix of 8, that are below `count`.
    INLINE unsigned get_mask(unsigned thread, int count) {
        count -= thread % 4 * 2;
        return count > 1 ? ~0U : count > 0 ? 0xFFFF : 0;
    }

    INLINE void multiply(unsigned thread, char *acc, const char *left, const char *right, int k_count) {
        if (k_count == Left::PADDED_K) {
            Base::multiply(thread, acc, left, right);
            return;
        }
        _Pragma("unroll 1") for (int k = 0; k < k_count; k += 16) {
            unsigned masks[] = {get_mask(thread, k_count - k), get_mask(thread, k_count - k - 8)};
            UNROLLED for (int i = 0; i < Base::COUNT_M; i++) {
                unsigned m = Base::get_warp_row(thread) + i * 16 + thread / 8 % 2 * 8;
                Lanes<unsigned, 4> a = Left::load_matrices(thread, left, m, k + thread / 16 % 2 * 8);
                EACH_LANE(4) a[l] &= masks[l / 2];
                UNROLLED for (int j = 0; j < Base::COUNT_N; j++) {
                    unsigned n = Base::get_warp_column(thread) + j * 8;
                    Lanes<unsigned, 4> b = Right::load_matrices(thread, right, n, k + thread / 8 % 2 * 8);
                    EACH_LANE(2) b[l] &= masks[l];
                    mma(T(), (f32 *)acc + 4 * (i * Base::COUNT_N + j), &a[0], &b[0]);
                }
            }
        }
    }
};

// The same as MmaSync, on two warpgroups. It is asynchronous: the accumulators and the tiles must be left alone until wait().
template <class T, class Left, class Right> struct MmaWarpgroup : MmaSync<T, Left, Right, Left::MN_EXTENT / 16> {
    enum { IS_STACKED = Left::MN_EXTENT == 128, N = Right::MN_EXTENT / (IS_STACKED ? 1 : 2) };

    // Keeps the compiler from moving uses of the accumulators across a fence or a wait.
    INLINE void pin_accumulators(char *acc) { EACH_LANE(N / 2) asm volatile("" : "+f"(((f32 *)acc)[l])::"memory"); }
    INLINE void begin_group(char *acc) {
        pin_accumulators(acc);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    }
    INLINE void commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

    // Call it between begin_group() and commit_group().
    INLINE void issue_products(unsigned thread, char *acc, const char *left, const char *right) {
        unsigned warpgroup = __shfl_sync(~0U, thread / 128, 0); // tells ptxas that the descriptors are warp-uniform
        UNROLLED for (int k = 0; k < Left::K_EXTENT; k += 16)
            Wgmma<T, N>::template multiply<!Left::IS_K_MAJOR, !Right::IS_K_MAJOR>(
                (f32 *)acc, Left::get_descriptor(left, IS_STACKED ? 64 * warpgroup : 0, k),
                Right::get_descriptor(right, IS_STACKED ? 0 : N * warpgroup, k));
    }

    INLINE void multiply(unsigned thread, char *acc, const char *left, const char *right) {
        begin_group(acc);
        issue_products(thread, acc, left, right);
        commit_group();
    }

    INLINE void multiply_fragments(unsigned, char *acc, char *left, const char *right) {
        EACH_LANE(Right::K_EXTENT / 4) asm volatile("" : "+r"(((unsigned *)left)[l])::"memory");
        begin_group(acc);
        UNROLLED for (int k = 0; k < Right::K_EXTENT; k += 16) Wgmma<T, N>::template multiply<!Right::IS_K_MAJOR>(
            (f32 *)acc, (unsigned *)left + k / 4, Right::get_descriptor(right, 0, k));
        commit_group();
    }

    INLINE void wait(char *acc) {
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin_accumulators(acc);
    }
};

// A warpgroup needs 64 rows. If the two split the columns, each needs 32 or more, in whole panels if they are MN-major.
template <class T, class Left, class Right, int WARPS_M,
          bool USES_WGMMA =
              HAS_WGMMA &&
              (Left::MN_EXTENT == 128 || (Left::MN_EXTENT == 64 && Right::MN_EXTENT >= (Right::IS_K_MAJOR ? 64 : 128)))>
struct MmaTensorOp : MmaSync<T, Left, Right, WARPS_M> {};
template <class T, class Left, class Right, int WARPS_M>
struct MmaTensorOp<T, Left, Right, WARPS_M, true> : MmaWarpgroup<T, Left, Right> {};

// ---- f32 products as sums of bf16 products

// Adds `sums` to `totals` if `is_valid`, and clears them. Tensor cores truncate their sums, but this addition rounds.
template <int COUNT> INLINE void flush_sums(char *totals, char *sums, bool is_valid) {
    EACH_LANE(COUNT) {
        if (is_valid)
            ((f32 *)totals)[l] += ((f32 *)sums)[l];
        ((f32 *)sums)[l] = 0;
    }
}

// Whether every thread of the block has `lost_bits` of 0 and finite totals. It overwrites the start of `buffer`.
template <int COUNT> INLINE bool is_split_exact(unsigned thread, char *buffer, char *totals, i32 lost_bits) {
    f32 zero_if_finite = 0;
    EACH_LANE(COUNT) zero_if_finite = fmaf(((f32 *)totals)[l], 0, zero_if_finite);
    unsigned *ballots = (unsigned *)buffer, ballot = collect_ballot(lost_bits || zero_if_finite != 0);
    if (thread % 32 == 0)
        ballots[thread / 32] = ballot;
    __syncthreads();
    EACH_LANE(8) ballot |= ballots[l];
    __syncthreads();
    return !ballot;
}
