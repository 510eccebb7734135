// PyTorch's type promotion.
#pragma once

#include "ir/scalar.h"

// An operand decides the result's dtype over those of lower standing, unless theirs is of a higher kind.
typedef enum { STANDING_NUMBER, STANDING_SCALAR_TENSOR, STANDING_TENSOR, STANDING_COUNT } PromotionCategory;

// The operands seen so far. A zeroed one has seen none.
typedef struct Promotion {
    DType dtypes[STANDING_COUNT];
} Promotion;

void promotion_add(Promotion *promotion, DType dtype, PromotionCategory standing);
DType promotion_result(const Promotion *promotion);
