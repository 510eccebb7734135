"""What the package needs of torch.cuda."""

import contextlib
from collections.abc import Iterator

import torch

from tdsl._call import Library

ALIGNMENT = 16  # in bytes, of the tensors that compiled functions take


@contextlib.contextmanager
def use_current_stream(library: Library, device: torch.device | None) -> Iterator[None]:
    """Makes `device` current, unless it is None, and has the library queue its work on that device's current stream."""
    with torch.cuda.device(device):
        library.set_stream(torch.cuda.current_stream().cuda_stream)
        yield
