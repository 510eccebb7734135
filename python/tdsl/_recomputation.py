"""Rejects activation checkpointing of a function that draws random numbers.

torch.utils.checkpoint repeats a call during backward(), but restores only PyTorch's own random state.
"""

import sys
from types import FrameType

# The modules that repeat a call: eagerly, and in a graph of torch.compile.
RECOMPUTING_MODULES = ("torch.utils.checkpoint", "torch._prims.rng_prims")
ENGINE_MODULE = "torch.autograd.graph"


def _is_called_by_checkpoint() -> bool:
    """Searches the stack as far as the innermost backward(), whose hooks may make calls of their own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in (*RECOMPUTING_MODULES, ENGINE_MODULE):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"] in RECOMPUTING_MODULES


def check_not_recomputed(name: str, is_tracked: bool = False) -> None:
    """A call that `is_tracked` by autograd during backward() counts as recomputed, whichever library makes it."""
    torch = sys.modules.get("torch")
    if torch and torch._C._current_graph_task_id() >= 0 and (is_tracked or _is_called_by_checkpoint()):
        raise RuntimeError(
            f"{name}() draws random numbers, so torch.utils.checkpoint cannot recompute it: "
            "call it outside the checkpoint, where it saves only its inputs"
        )
