"""A seeded generator of .tdsl source programs. random_sources.py compares them with PyTorch."""

from __future__ import annotations

import random

from . import aliases, chains, control_flow, masks, scalars, sizes
from .builder import Builder

FAMILIES = {
    "sizes": sizes.build_program,
    "aliases": aliases.build_program,
    "scalars": scalars.build_program,
    "masks": masks.build_program,
    "chains": chains.build_program,
    "control_flow": control_flow.build_program,
}


def get_family(seed: int) -> str:
    return list(FAMILIES)[seed % len(FAMILIES)]


def generate_source(seed: int) -> str:
    """Return a file with one exported function, `case`, and the directives that program.py reads."""
    builder = Builder(random.Random(seed))
    FAMILIES[get_family(seed)](builder)
    return builder.format_source()
