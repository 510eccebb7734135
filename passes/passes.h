// The passes that both devices share. pipeline.c lists those on the graph, and each backend lists the others.
#pragma once

#include "passes/backend.h"

// On the graph
void remove_dead_variables(Graph *graph);
void simplify_variables(Graph *graph);
void convert_branches(Graph *graph);
void hoist_from_loops(Graph *graph);
void sink_from_loops(Graph *graph);
void rematerialize_residuals(Graph *graph);
void split_variables(Graph *graph);
void lower_updates(Graph *graph);
void push_down_slices(Graph *graph);
void split_pairs(Graph *graph);
void simplify_graph(Graph *graph);
void fold_scales(Graph *graph);
void contract_multiply_adds(Graph *graph);
void assign_size_hints(Graph *graph);
void outline_regions(Graph *graph);
// Returns whether the next pass applies. If so, packs its constant filters, and sets `*variant`, which has a condition
// if a filter has a run-time shape.
bool prepare_winograd_convolutions(Graph *graph, Variant *variant);
void rewrite_winograd_convolutions(Graph *graph);

// On the tile program
void build_stages(Program *program);
void order_stages(Program *program);
void fuse_kernels(Program *program);
void recompute_tensors(Program *program);
void fuse_loop_body(Program *body);
void schedule_kernels(Program *program); // runs the backend's kernel passes
void hoist_kernels(Program *program);
void double_buffer_variables(Program *body);
void allocate_workspace(Program *program);
void lower_to_loops(Program *program);

// On a kernel
void form_nests(Program *program, Kernel *kernel); // and gives each tensor its memory space
void bound_masked_loops(Program *program, Kernel *kernel);
void split_reductions(Program *program, Kernel *kernel);
void allocate_scratch(Program *program, Kernel *kernel);

// Reports on a finished program
void summarize_program(Text *out, const Program *program);
void explain_program(Text *out, const Program *program);
void print_dot_graph(Text *out, const Program *program);
