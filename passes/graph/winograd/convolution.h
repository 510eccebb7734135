// Recognizes the sums that Winograd's algorithm computes faster: convolutions, and their two gradients.
#pragma once

#include "ir/graph.h"

enum { MAX_WINDOWS = 3, MAX_TILE_POINTS = 64 }; // the rounding error grows with each axis of a tile
enum { GROUP_TAPS = 3 };

// Two axes of the terms that index the image as `stride * position + tap`. Exactly one of them is reduced.
typedef struct Window {
    int position_axis, tap_axis, stride;
    int tap_count, tile_size; // a tile has `tile_size` positions, and `tap_count + tile_size - 1` points
    int group_axis;           // or NO_AXIS
} Window;

// The three tensors of `features[n, k, p] = sum(image[n, c, p + t] * filter[k, c, t])`. The image is always an operand.
// The result is the features or, in a filter's gradient, the filter.
typedef enum { ROLE_IMAGE, ROLE_FILTER, ROLE_FEATURES, CONVOLUTION_ROLE_COUNT } ConvolutionRole;

typedef struct ConvolutionOperand {
    const Node *view;
    const IndexMap *map; // from the terms to the view's source
} ConvolutionOperand;

// The terms have the shape of the operands' views, unless a window is long or has a run-time length. Its tap axis then
// has GROUP_TAPS taps, and an appended *group axis* enumerates the groups, which are summed as channels are.
// A strided window has a group for each phase `tap % stride`, in which it slides at a stride of 1.
typedef struct Convolution {
    const Node *sum;
    ConvolutionOperand image, other;
    ConvolutionRole other_role, result_role;
    Axes axes[CONVOLUTION_ROLE_COUNT], reduced_axes, group_axes; // of the terms
    int window_count;
    Window windows[MAX_WINDOWS];
} Convolution;

static inline int window_count_points(Window window) {
    return window.tap_count + window.tile_size - 1;
}

static inline const Shape *convolution_get_terms(const Convolution *convolution) {
    return &convolution->image.map->domain;
}

// Returns whether `node` is a convolution that is worth transforming at the size hints. If so, sets `*convolution`.
bool match_convolution(const Node *node, Convolution *convolution);
bool has_dynamic_filter(const Convolution *convolution); // whether its shape depends on run-time sizes
// Negative at the sizes at which it is not worth transforming.
Size estimate_convolution_saving(const Convolution *convolution);
