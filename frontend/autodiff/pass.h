// The state of one backward pass, which backward.c and backward_loop.c share.
#pragma once

#include "frontend/autodiff/backward.h"

// An entry that the seeds can reach.
typedef struct EntryState {
    TapeEntry *entry;
    bool is_requested, leads_to_requested;
    bool is_boundary;  // its gradient is not propagated to its operands
    Traced *gradients; // one for each result; a NULL node until something arrives
    bool is_reached;
    Node *presence; // as in a Gradient
    int storage_id; // of the first of `gradients`
    bool is_view;
} EntryState;

typedef struct BackwardPass {
    Tape *tape;
    Compiler *compiler;
    LIST(EntryState *) visits;
    Map by_order;
    int storage_count;
    int first_order;      // the operands of older entries are not visited
    const TapeLoop *body; // if not NULL, nor are those of entries outside this loop
} BackwardPass;

EntryState *find_visit(const BackwardPass *pass, const TapeEntry *entry);
EntryState *add_visit(BackwardPass *pass, TapeEntry *entry);
// Adds the ancestors of the visits so far, up to the boundary, and sorts them.
void add_ancestors(BackwardPass *pass);
// The operand's visit, if a gradient for it would be of use.
EntryState *find_useful_operand(const BackwardPass *pass, const TapeEntry *entry, int operand);
void mark_useful_visits(BackwardPass *pass); // once the requested ones are marked
void deliver_gradient(BackwardPass *pass, EntryState *visit, Traced gradient, Node *presence);
void propagate_gradients(BackwardPass *pass);

// ---- backward_loop.c

void backpropagate_loop(BackwardPass *pass, const EntryState *visit);
// Reports an error if the entries of a loop can't give the gradients that `pass` requests.
void check_loop_gradients(const BackwardPass *pass, TapeEntryList requested);
// Each takes and returns NULL for true.
Node *presence_and(Node *a, Node *b);
Node *presence_or(Node *a, Node *b);
