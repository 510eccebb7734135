// The device library that generated kernels call. It needs no header, and a GPU of compute capability 8.0 or later.

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define EACH_LANE(count) UNROLLED for (int l = 0; l < (count); l++)

// NVRTC's loop passes cost far more than straight-line code, so what a kernel uses many times has no loops. LANES_N
// repeats a statement for each `l` below N. LANES does so for a `count` that depends on a template's parameters.
#define AT_LANE(index, ...) { constexpr int l = index; __VA_ARGS__; }
#define LANES_2(...) AT_LANE(0, __VA_ARGS__) AT_LANE(1, __VA_ARGS__)
#define LANES_4(...) LANES_2(__VA_ARGS__) AT_LANE(2, __VA_ARGS__) AT_LANE(3, __VA_ARGS__)
#define LANES_8(...) \
    LANES_4(__VA_ARGS__) AT_LANE(4, __VA_ARGS__) AT_LANE(5, __VA_ARGS__) AT_LANE(6, __VA_ARGS__) AT_LANE(7, __VA_ARGS__)
#define LANES(count, ...) static_assert(count <= 8); LANES_8(if constexpr (l < (count)) { __VA_ARGS__; })

typedef unsigned char u8;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 {
    unsigned short bits;
};
struct bf16 {
    unsigned short bits;
};

// A vector of N adjacent elements, which one thread holds.
template <class T, int N> struct Lanes {
    T lane[N];
    __device__ T &operator[](int l) { return lane[l]; }
    __device__ const T &operator[](int l) const { return lane[l]; }
};

template <class To, class From> INLINE To bitcast(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}

// ---- Arithmetic. Integers wrap, and nothing traps.

template <class T> struct Unsigned {
    typedef unsigned type;
};
template <> struct Unsigned<i64> {
    typedef u64 type;
};
#define UNSIGNED(x) ((typename Unsigned<T>::type)(x))

template <class T> INLINE T add(T a, T b) {
    return T(UNSIGNED(a) + UNSIGNED(b));
}
template <class T> INLINE T sub(T a, T b) {
    return T(UNSIGNED(a) - UNSIGNED(b));
}
template <class T> INLINE T mul(T a, T b) {
    return T(UNSIGNED(a) * UNSIGNED(b));
}
template <class T> INLINE T negate(T a) {
    return sub(T(0), a);
}
template <class T> INLINE T absolute(T a) {
    return a < 0 ? negate(a) : a;
}
template <class T> INLINE T divide_unsigned(T a, T b) {
    return T(UNSIGNED(a) / UNSIGNED(b));
}
template <class T> INLINE T divide(T a, T b) {
    return b == 0 ? T(0) : b == -1 ? negate(a) : T(a / b);
}
template <class T> INLINE T rem(T a, T b) {
    return b == 0 || b == -1 ? T(0) : T(a % b);
}
template <class T> INLINE bool is_valid_shift(T count) {
    return UNSIGNED(count) < 8 * sizeof(T);
}
template <class T> INLINE T shl(T a, T b) {
    return is_valid_shift(b) ? T(UNSIGNED(a) << b) : T(0);
}
template <class T> INLINE T shr(T a, T b) {
    return is_valid_shift(b) ? T(a >> b) : T(a < 0 ? -1 : 0);
}
template <class T> INLINE T lshr(T a, T b) {
    return is_valid_shift(b) ? T((UNSIGNED(a) & UNSIGNED(-1) >> 8 * (sizeof UNSIGNED(a) - sizeof a)) >> b) : T(0);
}

template <class T> INLINE T select(bool condition, T a, T b) {
    return condition ? a : b;
}

// CUDA's pow() misses some exact powers of two.
template <class T> INLINE T power(T a, T b) {
    return a == 2 ? exp2(b) : pow(a, b);
}

// These propagate NaN.
template <class T> INLINE T maximum(T a, T b) {
    return a > b || a != a ? a : b;
}
template <class T> INLINE T minimum(T a, T b) {
    return a < b || a != a ? a : b;
}
INLINE f32 maximum(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
INLINE f32 minimum(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE i64 saturate_to_i64(f32 x) {
    return x == x ? __float2ll_rz(x) : 0;
}
INLINE i64 saturate_to_i64(f64 x) {
    return x == x ? __double2ll_rz(x) : 0;
}
INLINE f32 to_f32(bf16 x) {
    return bitcast<f32>(unsigned(x.bits) << 16);
}
INLINE f32 to_f32(f16 x) {
    f32 y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}
INLINE f16 to_f16(f32 x) {
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}
INLINE bf16 to_bf16(f32 x) {
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}

// ---- Memory

// The type with which a V is loaded or stored in as few instructions as possible. f32 needs no move between types.
template <class V, int BYTES = sizeof(V)> struct AccessType {
    typedef Lanes<uint4, BYTES / 16> type;
};
template <class V> struct AccessType<V, 8> {
    typedef uint2 type;
};
template <class V> struct AccessType<V, 4> {
    typedef unsigned type;
};
template <class V> struct AccessType<V, 2> {
    typedef unsigned short type;
};
template <class V> struct AccessType<V, 1> {
    typedef u8 type;
};
template <> struct AccessType<Lanes<f32, 4>> {
    typedef float4 type;
};
template <> struct AccessType<Lanes<f32, 2>> {
    typedef float2 type;
};
template <> struct AccessType<f32> {
    typedef f32 type;
};

// A bool in memory is true if its byte is not 0.
template <class V, class W> INLINE void decode(V &value, W word) {
    value = bitcast<V>(word);
}
INLINE void decode(bool &value, u8 word) {
    value = word != 0;
}
template <int N, class W> INLINE void decode(Lanes<bool, N> &value, W word) {
    LANES(N, value[l] = bitcast<Lanes<u8, N>>(word)[l] != 0);
}

// load() and store() need `address` to be aligned to sizeof(V), or to 16 bytes if that is less.
template <class V> INLINE V load(const char *address, bool in_bounds = true) {
    typename AccessType<V>::type word = {};
    if (in_bounds)
        word = *(const decltype(word) *)address;
    V value;
    decode(value, word);
    return value;
}
template <class V> INLINE void store(char *address, V value, bool in_bounds = true) {
    typedef typename AccessType<V>::type W;
    if (in_bounds)
        *(W *)address = bitcast<W>(value);
}

INLINE bool get_mask_lane(bool mask, int) {
    return mask;
}
template <int N> INLINE bool get_mask_lane(Lanes<bool, N> mask, int l) {
    return mask[l];
}

template <class T, int N, class Mask> INLINE bool can_access_vector(const char *address, Mask mask) {
    bool is_vector_access = u64(address) % (N * sizeof(T) < 16 ? N * sizeof(T) : 16) == 0;
    LANES(N, is_vector_access &= get_mask_lane(mask, l));
    return is_vector_access;
}

// These use one vector access if `address` is aligned and all of `mask` is true, and otherwise one access per lane.
template <class T, int N, class Mask> INLINE Lanes<T, N> load_lanes(const char *address, Mask mask) {
    if (can_access_vector<T, N>(address, mask))
        return load<Lanes<T, N>>(address);
    Lanes<T, N> value;
    LANES(N, value[l] = load<T>(address + l * sizeof(T), get_mask_lane(mask, l)));
    return value;
}
template <class T, int N, class Mask> INLINE void store_lanes(char *address, Lanes<T, N> value, Mask mask) {
    if (can_access_vector<T, N>(address, mask))
        return store(address, value);
    LANES(N, store(address + l * sizeof(T), value[l], get_mask_lane(mask, l)));
}

INLINE void atomic_add(char *address, i32 x) {
    atomicAdd((i32 *)address, x);
}
INLINE void atomic_add(char *address, i64 x) {
    atomicAdd((u64 *)address, u64(x));
}
INLINE void atomic_max(char *address, i32 x) {
    atomicMax((i32 *)address, x);
}
INLINE void atomic_max(char *address, i64 x) {
    atomicMax((i64 *)address, x);
}

INLINE void copy_bytes(char *destination, const char *source, i64 count) {
    _Pragma("unroll 1") for (i64 i = 0; i < count; i++) destination[i] = source[i];
}

// ---- Dependent launches. From sm_90 on, a kernel may start before the previous one in its stream has finished.

// A __restrict__ pointer's loads are non-coherent, and the compiler may move those above wait_for_previous_kernel().
#if __CUDA_ARCH__ >= 900
#define RESTRICT
#define GRID_DEPENDENCY_CONTROL(action) asm volatile("griddepcontrol." action ";" ::: "memory")
#else
#define RESTRICT __restrict__
#define GRID_DEPENDENCY_CONTROL(action)
#endif

// Every thread calls this before it accesses global memory.
INLINE void wait_for_previous_kernel() {
    GRID_DEPENDENCY_CONTROL("wait");
}
// The next kernel's blocks may start once every block has called this, or has exited.
INLINE void launch_next_kernel() {
    GRID_DEPENDENCY_CONTROL("launch_dependents");
}

// ---- Blocks and thread groups. `group_size` is a power of two. Every thread of the block must make each call.

extern __shared__ __align__(1024) char all_shared_memory[];
INLINE char *get_shared_memory() {
    return all_shared_memory;
}
// Each nest calls this again, and `volatile` keeps the compiler from merging the calls. Otherwise it would hoist the
// addresses of all nests out of the loops around them, and run out of registers.
INLINE i64 get_thread_index() {
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}
INLINE i64 get_block_index() {
    return blockIdx.x;
}
INLINE i64 get_block_count() {
    return gridDim.x;
}
INLINE i64 ceil_log2(i64 count) {
    return count > 1 ? 32 - __clz(int(count) - 1) : 0;
}

// Bit l of the result is the `condition` of lane l of the warp.
INLINE i64 collect_ballot(bool condition) { return __ballot_sync(~0U, condition); }
INLINE i64 count_set_bits(i64 ballot) {
    unsigned count;
    asm("popc.b32 %0, %1;" : "=r"(count) : "r"(unsigned(ballot)));
    return count;
}

struct op_add {
    template <class T> INLINE T apply(T a, T b) { return add(a, b); }
    INLINE f32 apply(f32 a, f32 b) { return a + b; }
    INLINE f64 apply(f64 a, f64 b) { return a + b; }
};
struct op_mul {
    template <class T> INLINE T apply(T a, T b) { return mul(a, b); }
    INLINE f32 apply(f32 a, f32 b) { return a * b; }
    INLINE f64 apply(f64 a, f64 b) { return a * b; }
};
struct op_max {
    template <class T> INLINE T apply(T a, T b) { return maximum(a, b); }
};
struct op_max_num {
    template <class T> INLINE T apply(T a, T b) { return a < b ? b : a; }
};
struct op_min {
    template <class T> INLINE T apply(T a, T b) { return minimum(a, b); }
};

template <class Op, class T> INLINE T combine(T a, T b) {
    return Op::apply(a, b);
}
template <class Op, class T, int N> INLINE Lanes<T, N> combine(Lanes<T, N> a, Lanes<T, N> b) {
    LANES(N, a[l] = Op::apply(a[l], b[l]));
    return a;
}

// Returns the `value` of lane `thread` of the warp.
template <class V> INLINE V shuffle(V value, int thread) {
    unsigned words[(sizeof(V) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
    LANES(sizeof words / 4, words[l] = __shfl_sync(~0U, words[l], thread));
    memcpy(&value, words, sizeof value);
    return value;
}
template <class T, int N> INLINE Lanes<T, N> shuffle(Lanes<T, N> value, int thread) {
    LANES(N, value[l] = shuffle(value[l], thread));
    return value;
}

template <class Op, class T, int N> INLINE T reduce_lanes(Lanes<T, N> value) {
    if constexpr (N == 1) {
        return value[0];
    } else {
        Lanes<T, N / 2> half;
        LANES(N / 2, half[l] = Op::apply(value[l], value[l + N / 2]));
        return reduce_lanes<Op>(half);
    }
}

// The group's first thread gets the result. Consecutive threads of a group are `thread_stride` apart. The steps are
// unrolled only if IS_CONSTANT, which says that `group_size` and `thread_stride` are known at compile time.
template <class Op, bool IS_CONSTANT, class V>
INLINE V reduce_group(V value, int group_size, int thread_stride, char *buffer) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, span = group_size * thread_stride;
    if constexpr (IS_CONSTANT) {
        LANES(5, {
            int distance = 16 >> l;
            if (distance >= thread_stride && distance < span)
                value = combine<Op>(value, shuffle(value, lane ^ distance));
        });
    } else {
        _Pragma("unroll 1") for (int distance = min(span, 32) >> 1; distance >= thread_stride; distance >>= 1)
            value = combine<Op>(value, shuffle(value, lane ^ distance));
    }
    if (span <= 32)
        return value;
    int per_warp = min(thread_stride, 32), step = max(thread_stride, 32);
    char *slot = buffer + (warp * per_warp + lane) * int(sizeof(V));
    store(slot, value, lane < per_warp);
    __syncthreads();
    if ((threadIdx.x & (span - 1)) < thread_stride) {
        _Pragma("unroll (IS_CONSTANT ? 32 : 1)") for (int other = step; other < span; other += step)
            value = combine<Op>(value, load<V>(slot + (other >> 5) * per_warp * int(sizeof(V))));
    }
    __syncthreads();
    return value;
}

// An inclusive scan over the lanes of all the group's threads.
template <class Op, class T, int N> INLINE Lanes<T, N> scan_group(Lanes<T, N> value, int group_size, char *buffer) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, index_in_group = lane & (group_size - 1);
    EACH_LANE(N - 1) value[l + 1] = Op::apply(value[l], value[l + 1]);
    T total = value[N - 1];
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < group_size) {
            T lower = shuffle(total, lane - distance);
            total = index_in_group >= distance ? Op::apply(lower, total) : total;
        }
    }
    T prefix = shuffle(total, lane - 1);
    if (index_in_group > 0)
        EACH_LANE(N) value[l] = Op::apply(prefix, value[l]);
    if (group_size <= 32)
        return value;
    store(buffer + warp * sizeof(T), total, lane == 31);
    __syncthreads();
    int first = warp & -(group_size / 32);
    if (warp > first) {
        prefix = load<T>(buffer + first * sizeof(T));
        for (int other = first + 1; other < warp; other++)
            prefix = Op::apply(prefix, load<T>(buffer + other * sizeof(T)));
        EACH_LANE(N) value[l] = Op::apply(prefix, value[l]);
    }
    __syncthreads();
    return value;
}
template <class Op, class T> INLINE T scan_group(T value, int group_size, char *buffer) {
    return scan_group<Op>(Lanes<T, 1>{{value}}, group_size, buffer)[0];
}

template <class T> INLINE T broadcast_last_thread(T value, int group_size, char *buffer) {
    int last = threadIdx.x | (group_size - 1);
    if (group_size <= 32)
        return shuffle(value, last % 32);
    store(buffer + last / 32 * sizeof(T), value, threadIdx.x == last);
    __syncthreads();
    value = load<T>(buffer + last / 32 * sizeof(T));
    __syncthreads();
    return value;
}

// Returns the number of blocks that took a ticket from `counter` before this one.
INLINE i64 take_ticket(char *counter, char *buffer) {
    if (threadIdx.x == 0)
        store(buffer, atomicAdd((u64 *)counter, 1));
    __syncthreads();
    i64 ticket = load<i64>(buffer);
    __syncthreads();
    return ticket;
}

// A slot starts as zeros. Each word holds half of the value and a flag of its own, so no fence is needed between them.
struct ScanSlot {
    volatile u64 words[2];
};
template <class T> INLINE void publish_total(ScanSlot *slot, T total) {
    unsigned halves[2] = {};
    memcpy(halves, &total, sizeof total);
    EACH_LANE((sizeof total + 3) / 4) slot->words[l] = 1ULL << 32 | halves[l];
}
template <class T> INLINE T wait_for_total(const ScanSlot *slot) {
    unsigned halves[2];
    EACH_LANE((sizeof(T) + 3) / 4) {
        u64 word;
        do
            word = slot->words[l];
        while (!word);
        halves[l] = unsigned(word);
    }
    T total;
    memcpy(&total, halves, sizeof total);
    return total;
}

// Publishes thread 0's `total` for tile `node` of a row of `node_count`, and returns the reduction of the earlier tiles.
// The slots form a tree with 32 children for each node, one level after another, and a node's last tile publishes it. At
// each level a warp combines the node's earlier siblings, so the order of the operations doesn't depend on timing.
template <class Op, class T>
INLINE T look_back(T total, T identity, char *states, i64 node, i64 node_count, bool is_in_bounds, char *buffer) {
    if (threadIdx.x < 32) {
        ScanSlot *level = (ScanSlot *)states;
        T prefix = identity;
        for (bool is_last_tile = true; is_in_bounds; level += node_count, node_count >>= 5, node >>= 5) {
            if (is_last_tile && threadIdx.x == 0)
                publish_total(level + node, total);
            if (node == 0)
                break;
            int index = node & 31;
            T earlier = threadIdx.x < index ? wait_for_total<T>(level + node - index + threadIdx.x) : identity;
            earlier = reduce_group<Op, true>(earlier, 32, 1, buffer);
            prefix = Op::apply(earlier, prefix);
            total = Op::apply(earlier, total);
            is_last_tile &= index == 31;
        }
        store(buffer, prefix, threadIdx.x == 0);
    }
    __syncthreads();
    T prefix = load<T>(buffer);
    __syncthreads();
    return prefix;
}

// Copies pair `index` of run `run` of a row to its rank in the merge of its group of `fan_in` runs, if that is below
// `merged_capacity`. A run has the least (key, position) pairs, at most `capacity`, of its `span` of the `length` keys.
INLINE void merge_pair(const char *runs, i64 capacity, char *merged, i64 merged_capacity, i64 run, i64 index, i64 length,
                       i64 span, i64 fan_in) {
    typedef Lanes<i64, 2> Pair;
    if (run * span + index >= length)
        return;
    Pair pair = load<Pair>(runs + (run * capacity + index) * sizeof(Pair));
    i64 group = run / fan_in, rank = index;
    _Pragma("unroll 1") for (i64 other = group * fan_in; other < (group + 1) * fan_in && other * span < length; other++) {
        i64 low = 0, high = other == run || rank >= merged_capacity ? 0 : min(capacity, length - other * span);
        while (low < high) {
            i64 middle = (low + high) >> 1, key = load<i64>(runs + (other * capacity + middle) * sizeof(Pair));
            if (key < pair[0] || (key == pair[0] && other < run))
                low = middle + 1;
            else
                high = middle;
        }
        rank += low;
    }
    store(merged + (group * merged_capacity + rank) * sizeof(Pair), pair, rank < merged_capacity);
}

// Sorts each row of `length` keys, of `count` in all, and their positions with them. It is a bitonic network whose
// comparisons all go one way, so that a row needs no padding.
template <class Key> INLINE void sort_rows(char *key_bytes, char *position_bytes, i64 count, i64 length) {
    if (length < 2)
        return;
    Key *keys = (Key *)key_bytes;
    i64 *positions = (i64 *)position_bytes;
    int pair_bits = 63 - __clzll(length - 1);
    i64 pairs = count / length << pair_bits;
    for (i64 sorted_length = 1; sorted_length < length; sorted_length *= 2) {
        for (i64 distance = sorted_length; distance > 0; distance /= 2) {
            for (i64 pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
                i64 row = (pair >> pair_bits) * length, pair_in_row = pair & ((1LL << pair_bits) - 1);
                i64 low = 2 * pair_in_row - (pair_in_row & (distance - 1));
                i64 high = low ^ (distance == sorted_length ? 2 * distance - 1 : distance);
                if (high >= length)
                    continue;
                Key a = keys[row + low], b = keys[row + high];
                i64 position_a = positions[row + low], position_b = positions[row + high];
                if (a > b || (a == b && position_a > position_b)) {
                    keys[row + low] = b, keys[row + high] = a;
                    positions[row + low] = position_b, positions[row + high] = position_a;
                }
            }
            __syncthreads();
        }
    }
}

// ---- Matrix multiply-accumulate. 256 threads multiply a BLOCK_M by BLOCK_K tile with a BLOCK_K by BLOCK_N tile, both
// in shared memory. Each holds its accumulators, `acc`, in fragments of adjacent columns. get_fragment_row() returns a
// fragment's row, and get_fragment_column() its column in units of fragments.

// With FMA instructions. K is outermost in both tiles. The threads form a grid with THREADS_N columns, of which a warp is
// 4 by 8, and each has COUNT_M by COUNT_N accumulators.
template <class T, int BLOCK_M, int BLOCK_N, int BLOCK_K, int LEFT_PITCH, int RIGHT_PITCH, int THREADS_N>
struct MmaSimt {
    enum { THREADS_M = 256 / THREADS_N, COUNT_M = BLOCK_M / THREADS_M, COUNT_N = BLOCK_N / THREADS_N };
    enum { MAX_VECTOR = 16 / sizeof(T) };
    enum { VECTOR_M = COUNT_M < MAX_VECTOR ? COUNT_M : MAX_VECTOR };
    enum { VECTOR_N = COUNT_N < MAX_VECTOR ? COUNT_N : MAX_VECTOR };
    INLINE int get_thread_y(unsigned thread) { return thread / (4 * THREADS_N) * 4 + thread / 8 % 4; }
    INLINE int get_thread_x(unsigned thread) { return thread / 32 % (THREADS_N / 8) * 8 + thread % 8; }
    INLINE int get_row(unsigned thread, int i) {
        return (i / VECTOR_M * THREADS_M + get_thread_y(thread)) * VECTOR_M + i % VECTOR_M;
    }
    INLINE i64 get_fragment_row(unsigned thread, int fragment) {
        return get_row(thread, fragment / (COUNT_N / VECTOR_N));
    }
    INLINE i64 get_fragment_column(unsigned thread, int fragment) {
        return fragment % (COUNT_N / VECTOR_N) * THREADS_N + get_thread_x(thread);
    }

    INLINE void clear(char *acc) { EACH_LANE(COUNT_M * COUNT_N)((T *)acc)[l] = 0; }

    // Four steps are up to 256 FMAs; more only cost compile time.
    template <bool IS_COLD = false>
    INLINE void multiply(unsigned thread, char *acc, const char *left, const char *right) {
        _Pragma("unroll (IS_COLD ? 1 : 4)") for (int k = 0; k < BLOCK_K; k++) {
            Lanes<T, VECTOR_M> a[COUNT_M / VECTOR_M];
            Lanes<T, VECTOR_N> b[COUNT_N / VECTOR_N];
            EACH_LANE(COUNT_M / VECTOR_M)
            a[l] = load<Lanes<T, VECTOR_M>>(left + (k * LEFT_PITCH + get_row(thread, l * VECTOR_M)) * sizeof(T));
            EACH_LANE(COUNT_N / VECTOR_N)
            b[l] = load<Lanes<T, VECTOR_N>>(right +
                                            (k * RIGHT_PITCH + get_fragment_column(thread, l) * VECTOR_N) * sizeof(T));
            EACH_LANE(COUNT_M * COUNT_N) {
                int i = l / COUNT_N, j = l % COUNT_N;
                ((T *)acc)[l] = fma(a[i / VECTOR_M][i % VECTOR_M], b[j / VECTOR_N][j % VECTOR_N], ((T *)acc)[l]);
            }
        }
    }
};

// ---- Random numbers. `random` is a tdsl_cuda_random: {seed, offset, host's seed, host's offset, replayed RNG calls}.

INLINE void advance_random_state(i64 *random, i64 seed, i64 offset, bool is_replayed) {
    wait_for_previous_kernel();
    launch_next_kernel();
    if (is_replayed) {
        random[0] = random[2];
        random[1] = add(random[3], random[4]++);
    } else {
        random[0] = random[2] = seed;
        random[1] = add(offset, random[4]);
        random[3] = add(offset, 1LL);
    }
}
