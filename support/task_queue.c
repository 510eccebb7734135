// A FIFO queue of tasks. Worker threads are started on demand, and exit when they find it empty.
#include "support/task_queue.h"

#include "support/list.h"

#include <pthread.h>
#include <sched.h>

typedef struct Task {
    struct Task *next;
    void (*run)(void *);
    void *argument;
} Task;

struct TaskQueue {
    Compiler *compiler;
    LIST(pthread_t) threads; // not yet joined
    int max_worker_count;
    pthread_mutex_t mutex; // guards the fields below
    Task *first, *last;
    int worker_count;
};

// Returns NULL if the queue is empty, and then decrements `worker_count` if `is_worker`.
static Task *pop_task(TaskQueue *queue, bool is_worker) {
    pthread_mutex_lock(&queue->mutex);
    Task *task = queue->first;
    if (task)
        queue->first = task->next;
    else
        queue->worker_count -= is_worker;
    pthread_mutex_unlock(&queue->mutex);
    return task;
}

static void *run_worker(void *queue) {
    for (Task *task; (task = pop_task(queue, true));)
        task->run(task->argument);
    return NULL;
}

static void join_workers(TaskQueue *queue) {
    while (queue->threads.count)
        pthread_join(queue->threads.items[--queue->threads.count], NULL);
}

static void cancel_tasks(void *resource) {
    TaskQueue *queue = resource;
    while (pop_task(queue, false))
        continue;
    join_workers(queue);
    pthread_mutex_destroy(&queue->mutex);
}

TaskQueue *task_queue_new(Compiler *c) {
    cpu_set_t affinity;
    int cpu_count = sched_getaffinity(0, sizeof affinity, &affinity) ? 1 : CPU_COUNT(&affinity);
    TaskQueue *queue = NEW(c, TaskQueue);
    *queue = (TaskQueue){.compiler = c, .max_worker_count = cpu_count - 1, .mutex = PTHREAD_MUTEX_INITIALIZER};
    compiler_defer(c, cancel_tasks, queue);
    return queue;
}

void task_queue_add(TaskQueue *queue, void (*run)(void *), void *argument) {
    Task *task = CLONE(queue->compiler, ((Task){.run = run, .argument = argument}));
    APPEND(queue->compiler, queue->threads, (pthread_t){0}); // it may fail, so it precedes the lock
    pthread_mutex_lock(&queue->mutex);
    *(queue->first ? &queue->last->next : &queue->first) = task;
    queue->last = task;
    if (queue->worker_count < queue->max_worker_count &&
        pthread_create(&LAST(queue->threads), NULL, run_worker, queue) == 0)
        queue->worker_count++;
    else
        queue->threads.count--;
    pthread_mutex_unlock(&queue->mutex);
}

void task_queue_wait(TaskQueue *queue) {
    for (Task *task; (task = pop_task(queue, false));)
        task->run(task->argument);
    join_workers(queue);
}
