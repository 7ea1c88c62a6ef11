"""How the extension reads and allocates each framework's tensors. It imports no framework."""

import importlib
import numbers
import sys
from typing import Any

from kiln._core import Kernel, Spec
from kiln._errors import InputError

HOST = -1
DLPACK_CUDA = 2

# Kiln's names, and those that the frameworks share.
LONG_NAMES = {
    "bool": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "tf32": "float32",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}


def dtype_name(dtype: Any) -> str:
    """Kiln's name for any framework's dtype, scalar type or name of one."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in LONG_NAMES and name not in SHORT_NAMES:
        raise InputError(f"{name} is not one of Kiln's dtypes")
    return SHORT_NAMES.get(name, name)


def numpy_dtype(name: str) -> Any:
    if name not in ("bf16", "e4m3", "e5m2"):
        return importlib.import_module("numpy").dtype(LONG_NAMES[name])
    try:
        return getattr(importlib.import_module("ml_dtypes"), LONG_NAMES[name])
    except ImportError:
        raise InputError(f"NumPy needs the package ml_dtypes to hold {name}") from None


def is_a(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def number(value: Any) -> int | float:
    if isinstance(value, numbers.Integral) or is_a(value, "numpy", "bool_"):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise InputError(f"a {type(value).__name__} is neither a tensor nor a number")


def spec_of_array(array: Any, address: int, device: int, read_only: bool) -> Spec:
    size = array.itemsize
    if any(step % size and n > 1 for step, n in zip(array.strides, array.shape, strict=True)):
        raise InputError("its strides are not whole elements")
    strides = [step // size for step in array.strides]
    return Spec(dtype_name(array.dtype), array.shape, strides, address, device, read_only)


class Dlpack:
    """Any tensor that has `__dlpack__`."""

    exchanges = True  # Whether to use DLPack's C exchange API, where the type has it.
    allocates = False

    def stream(self, tensor: Any) -> int:
        return 0

    def export(self, tensor: Any, stream: int) -> Any:
        """A DLPack capsule or a `Spec`, ready for use on `stream`."""
        on_gpu = tensor.__dlpack_device__()[0] == DLPACK_CUDA
        # DLPack's number for the default stream is 1.
        options = {"stream": stream or 1} if on_gpu else {}
        try:
            return tensor.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            return tensor.__dlpack__(**options)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        raise InputError(f"Kiln cannot allocate a {type(like).__name__}; pass the outputs as out=")


class Described(Dlpack):
    def export(self, tensor: Any, stream: int) -> Any:
        return tensor


class Numpy(Dlpack):
    """Read directly, since NumPy's DLPack has neither bf16 nor fp8."""

    exchanges = False

    def export(self, tensor: Any, stream: int) -> Any:
        return spec_of_array(tensor, tensor.ctypes.data, HOST, not tensor.flags.writeable)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return sys.modules["numpy"].empty(shape, numpy_dtype(dtype))


class Cupy(Dlpack):
    exchanges = False
    allocates = True

    def stream(self, tensor: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(tensor.device.id).ptr)

    def export(self, tensor: Any, stream: int) -> Any:
        if stream != self.stream(tensor):
            return super().export(tensor, stream)
        return spec_of_array(tensor, tensor.data.ptr, tensor.device.id, read_only=False)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))


class Torch(Dlpack):
    allocates = True

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.dtypes = {short: getattr(self.torch, long, None) for short, long in LONG_NAMES.items()}

    def stream(self, tensor: Any) -> int:
        return self.torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0

    def export(self, tensor: Any, stream: int) -> Any:
        return super().export(tensor.detach(), stream)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return like.new_empty(shape, dtype=self.dtypes[dtype])


class Jax(Dlpack):
    """Its arrays go through XLA, which alone knows their stream."""

    exchanges = False

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return importlib.import_module("kiln._xla").call(kernel, args, kwargs)


def adapter_for(value: Any) -> Dlpack | None:
    """Asked once for each type."""
    if isinstance(value, Spec):
        return Described()
    if is_a(value, "jax", "Array") or is_a(value, "jax.core", "Tracer"):
        return Jax()
    for adapter, *kind in [
        (Torch, "torch", "Tensor"),
        (Numpy, "numpy", "ndarray"),
        (Cupy, "cupy", "ndarray"),
    ]:
        if is_a(value, *kind):
            return adapter()
    return Dlpack() if hasattr(value, "__dlpack__") else None
