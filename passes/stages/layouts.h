// The interface between layout assignment and each backend's choice of the axes that should be innermost.
#pragma once

#include "ir/tile.h"

typedef struct LayoutContext {
    Axes channel_axes; // of a convolution. 0 for any other stage, such as the gradient of the weights
    bool has_earlier_contraction, has_later_contraction; // among the stage's transitive producers and consumers
} LayoutContext;

// Returns the axes that should move to the end of the stage's domain, or 0 if the stage has no preference.
typedef Axes (*LayoutSeeder)(const Program *program, const Stage *stage, LayoutContext context);

// Returns whether any stage has been given inner axes.
bool assign_layouts(Program *program, LayoutSeeder choose_inner_axes);
