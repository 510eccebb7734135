// The parts of rematerialization that other passes use.
#pragma once

#include "ir/tile.h"

// Gives `readers` their own copies of the stages that compute their superlinear inputs, where those can be recomputed.
void copy_superlinear_inputs(Program *program, StageList readers);
// Removes the stages that nothing reads any more, and orders the rest.
void reorder_recomputed_stages(Program *program);
