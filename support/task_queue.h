// Runs independent tasks on the other CPUs, while the calling thread continues.
#pragma once

#include "support/compiler.h"

typedef struct TaskQueue TaskQueue;

// compiler_free() drops the tasks that have not started, and waits for the others.
TaskQueue *task_queue_new(Compiler *c);
// `run` may be called on any thread, so it must not use the queue's Compiler, whether to allocate or to fail.
void task_queue_add(TaskQueue *queue, void (*run)(void *), void *argument);
// Helps to run the tasks, and returns when all have finished. No thread is left.
void task_queue_wait(TaskQueue *queue);
