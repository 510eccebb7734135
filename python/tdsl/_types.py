"""The language's tensor types, so that an editor knows them and Python can run a file that imports them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = object


class TensorType(Tensor):
    """A tensor of one dtype. The subscript gives its sizes, as in `f32[B, 3]`, or `f32[()]` for a scalar."""

    def __class_getitem__(cls, sizes: Any) -> Any:
        return cls


class f16(TensorType):
    """A tensor of torch.float16."""


class bf16(TensorType):
    """A tensor of torch.bfloat16."""


class f32(TensorType):
    """A tensor of torch.float32."""


class f64(TensorType):
    """A tensor of torch.float64."""


class c64(TensorType):
    """A tensor of torch.complex64."""


class c128(TensorType):
    """A tensor of torch.complex128."""


class i8(TensorType):
    """A tensor of torch.int8."""


class i16(TensorType):
    """A tensor of torch.int16."""


class i32(TensorType):
    """A tensor of torch.int32."""


class i64(TensorType):
    """A tensor of torch.int64."""


class u8(TensorType):
    """A tensor of torch.uint8."""


requires_grad = "requires_grad"
"""The last item of a type's subscript, if the function takes the tensor's gradient: `f32[N, requires_grad]`."""
