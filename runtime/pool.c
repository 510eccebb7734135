// The workers' threads: how they start, wait for tasks, sleep and stop.
#include "runtime/pool.h"

#include "runtime/float_mode.h"

#include <string.h>

enum {
    // In a chain of small kernels the next launch comes within this many spins, and stealing would only slow the
    // owners.
    SPINS_BEFORE_STEALING = 32,
    SPINS_PER_YIELD = 256,
    // Longer than the gaps in a training loop, since waking a thread takes as long as many small kernels.
    IDLE_NANOSECONDS = 300000,
};

typedef struct Worker {
    tdsl_pool *pool;
    int index;
    PlatformThread thread;
} Worker;

struct tdsl_pool {
    int count;
    tdsl_parallel_for *parallel_for;
    void *user;
    Worker *workers;  // by index, where 0 is the caller; they follow the shares
    int started;      // workers below this index have a thread
    unsigned lineage; // the value of `tdsl_fork_count` in the process that has those threads
    atomic_bool is_stopping;
    _Atomic uint32_t sleepers; // each worker's bit, from before it sleeps until the bell is rung for it
    _Atomic uint32_t bell;     // the futex
    Share shares[];
};

// ---- A worker

// Workers past the 31st have one bit between them.
static uint32_t sleeper_bit(int worker) {
    return 1U << (worker < 31 ? worker : 31);
}

static bool spin_for_tasks(Share *share, int spins) {
    for (int i = 0; i < spins; i++) {
        if (share_has_tasks(share))
            return true;
        spin_once();
    }
    return false;
}

// Yielding costs nothing on an idle core. On a busy one it gives up the core now, and not in the middle of a task.
static bool linger_for_tasks(tdsl_pool *pool, int worker) {
    for (int64_t deadline = tdsl_get_nanoseconds() + IDLE_NANOSECONDS;
         tdsl_get_nanoseconds() < deadline && !pool->is_stopping;) {
        if (spin_for_tasks(&pool->shares[worker], SPINS_PER_YIELD))
            return true;
        tdsl_yield_thread();
    }
    return false;
}

// Either the worker sees the tasks, or the caller sees its bit: each writes, fences and then reads.
static void sleep_for_tasks(tdsl_pool *pool, int worker) {
    uint32_t bell = pool->bell;
    atomic_fetch_or(&pool->sleepers, sleeper_bit(worker));
    atomic_thread_fence(memory_order_seq_cst);
    if (!share_has_tasks(&pool->shares[worker]) && !pool->is_stopping)
        tdsl_wait_on_futex(&pool->bell, bell, sleeper_bit(worker));
}

static void serve(void *argument) {
    tdsl_pool *pool = ((Worker *)argument)->pool;
    int worker = ((Worker *)argument)->index;
    float_mode_enter();
    while (!pool->is_stopping) {
        tdsl_shares_work(pool->shares, worker);
        if (spin_for_tasks(&pool->shares[worker], SPINS_BEFORE_STEALING))
            continue;
        tdsl_shares_steal(pool->shares, pool->count, worker);
        if (!linger_for_tasks(pool, worker))
            sleep_for_tasks(pool, worker);
    }
}

// ---- The caller

static void wake(tdsl_pool *pool, int team) {
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t bits = pool->sleepers & (sleeper_bit(team - 1) * 2 - 1);
    if (!bits)
        return;
    atomic_fetch_and(&pool->sleepers, ~bits);
    atomic_fetch_add(&pool->bell, 1);
    tdsl_wake_futex(&pool->bell, bits);
}

// The child of a fork has none of the threads, and perhaps half of another thread's launch.
static void forget_parents_threads(tdsl_pool *pool) {
    if (pool->lineage == tdsl_fork_count)
        return;
    pool->lineage = tdsl_fork_count;
    pool->started = 1;
    memset(pool->shares, 0, pool->count * sizeof(Share));
}

static void start_threads(tdsl_pool *pool, int team) {
    for (; pool->started < team; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        *worker = (Worker){pool, pool->started, {serve, .argument = worker}};
        if (!tdsl_start_thread(&worker->thread, pool->count))
            return;
    }
}

static void serve_for_host(void *closure, int worker) {
    tdsl_pool *pool = closure;
    uint64_t hosts_mode = float_mode_enter();
    tdsl_shares_work(pool->shares, worker);
    tdsl_shares_steal(pool->shares, pool->count, worker);
    float_mode_leave(hosts_mode);
}

void tdsl_pool_run(tdsl_pool *pool, Job job, int64_t task_count) {
    int team = task_count < pool->count ? (int)task_count : pool->count;
    forget_parents_threads(pool);
    tdsl_shares_deal(pool->shares, team, job, task_count);
    if (pool->parallel_for) {
        pool->parallel_for(pool->user, team, serve_for_host, pool);
        return;
    }
    if (pool->started < team)
        start_threads(pool, team);
    wake(pool, team);
    tdsl_shares_work(pool->shares, 0);
    tdsl_shares_steal(pool->shares, team, 0);
    tdsl_shares_await(pool->shares, team);
}

static size_t pool_bytes(int count) {
    return sizeof(tdsl_pool) + count * (sizeof(Share) + sizeof(Worker));
}

tdsl_pool *tdsl_pool_create(const tdsl_allocator *allocator, int count, tdsl_parallel_for *parallel_for, void *user) {
    tdsl_pool *pool = tdsl_allocate(allocator, pool_bytes(count));
    if (!pool)
        return NULL;
    memset(pool, 0, pool_bytes(count));
    pool->count = count;
    pool->parallel_for = parallel_for;
    pool->user = user;
    pool->workers = (Worker *)(pool->shares + count);
    pool->started = 1;
    pool->lineage = tdsl_fork_count;
    return pool;
}

void tdsl_pool_destroy(tdsl_pool *pool, const tdsl_allocator *allocator) {
    if (!pool)
        return;
    forget_parents_threads(pool);
    pool->is_stopping = true;
    wake(pool, pool->count);
    for (int i = 1; i < pool->started; i++)
        tdsl_join_thread(&pool->workers[i].thread);
    tdsl_release(allocator, pool, pool_bytes(pool->count));
}

int tdsl_pool_count(const tdsl_pool *pool) {
    return pool->count;
}
