// Reverse-mode differentiation along the tape.
#pragma once

#include "frontend/autodiff/tape.h"

typedef struct Gradient {
    TapeEntry *entry;
    Traced value;   // of the type of the step's result
    int storage_id; // equal for gradients that share storage in PyTorch; a seed's is its index
    bool is_view;   // a new view of that storage, which PyTorch takes as a leaf's .grad without copying
    Node *presence; // bool[()], or NULL for true. Where it is false, `value` is zero and PyTorch's gradient is None
} Gradient;
typedef LIST(Gradient) GradientList;
typedef LIST(TapeEntry *) TapeEntryList;

// Carries the seeds back to the `requested` entries, or to those with a grad_owner if the list is empty. Gives the
// gradient of each such entry that they reach, and of those with a grad_owner on the way. If the tape is recording,
// those can be differentiated in turn.
GradientList backpropagate(Tape *tape, GradientList seeds, TapeEntryList requested);
// As backpropagate(), but no gradient passes through an entry of `boundary`, even to another one. Returns the gradient
// of each, with a NULL node where none arrives.
Traced *backpropagate_to_boundary(Tape *tape, GradientList seeds, TapeEntryList boundary);
// Returns `roots`, which may be NULL, and their ancestors, oldest first. Stops at entries older than `first_order`.
TapeEntryList find_tape_ancestors(Tape *tape, TapeEntryList roots, int first_order);
