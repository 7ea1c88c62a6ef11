"""How the extension reads and allocates each framework's tensors. It imports no framework."""

import functools
import hashlib
import importlib
import numbers
import sys
import threading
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

# Formats that Kiln has no dtype for, and the parameters that take their bytes as u8.
PACKED = {
    "float8_e8m0fnu": {("matmul_mx", "a_scales"), ("matmul_mx", "b_scales")},
    "float4_e2m1fn_x2": {("matmul_mx", "a"), ("matmul_mx", "b")},
}
F32_SCALES = {("scaled_matmul", "a_scale"), ("scaled_matmul", "b_scale")}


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


def substitute_dtype(dtype: Any, kernel: str, parameter: str) -> str | None:
    """The dtype in which a parameter takes a packed format: u8 for bytes, f32 for values."""
    name = str(dtype).removeprefix("torch.")
    if name not in PACKED:
        return None
    if (kernel, parameter) in PACKED[name]:
        return "u8"
    if name == "float8_e8m0fnu" and (kernel, parameter) in F32_SCALES:
        return "f32"
    raise InputError(f"{name} is not one of Kiln's dtypes; convert it, or view its bytes as uint8")


def no_seed(kernel: str, reason: str) -> InputError:
    return InputError(f"{kernel}: 'seed' is missing, and {reason}")


def is_a(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_tensor(value: Any) -> bool:
    """NumPy's scalars and their types have `__dlpack__` too in recent versions."""
    is_scalar = isinstance(value, type) or is_a(value, "numpy", "generic")
    return hasattr(value, "__dlpack__") and not is_scalar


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
    traces = False  # Whether `call` makes every call.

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

    def stand_in(self, tensor: Any, kernel: str, parameter: str) -> Any:
        """For a tensor that cannot be read where it lies: an equal one that can, or else itself."""
        return tensor

    def seed(self, like: Any, kernel: str) -> int:
        """63 fresh bits from the framework's global generator."""
        raise no_seed(kernel, f"a {type(like).__name__} has no generator to draw one from")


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

    def stand_in(self, tensor: Any, kernel: str, parameter: str) -> Any:
        dtype = substitute_dtype(tensor.dtype, kernel, parameter)
        if dtype is None:
            return tensor
        return tensor.view("uint8") if dtype == "u8" else tensor.astype("float32")

    def seed(self, like: Any, kernel: str) -> int:
        return int(sys.modules["numpy"].random.randint(2**63, dtype="uint64"))


class Masked(Numpy):
    def export(self, tensor: Any, stream: int) -> Any:
        if sys.modules["numpy.ma"].is_masked(tensor):
            raise InputError("a kernel would ignore its mask; pass `filled(value)`")
        return super().export(tensor, stream)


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

    def seed(self, like: Any, kernel: str) -> int:
        cupy = sys.modules["cupy"]
        with like.device:
            if cupy.cuda.get_current_stream().is_capturing():
                raise no_seed(kernel, "a graph would replay the one drawn now")
            high, low = cupy.random.randint(2**31 - 1, size=2).tolist()
        return int(high << 32 | low)


class Torch(Dlpack):
    """bindings/pytorch.h has the part that every launch runs."""

    allocates = True
    generator_lock = threading.Lock()

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self.torch_dtypes = {short: getattr(torch, long) for short, long in LONG_NAMES.items()}
        # After a graph break, torch.compile would go on to trace whatever Python the kernel calls.
        for name in ("call", "stand_in", "seed"):
            setattr(self, name, torch._disable_dynamo(functools.partial(getattr(self, name))))

    def stream(self, tensor: Any) -> int:
        return self.torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0

    def export(self, tensor: Any, stream: int) -> Any:
        return super().export(tensor.detach(), stream)

    @functools.cached_property
    def autograd(self) -> Any:
        return importlib.import_module("kiln._autograd")

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.autograd.call(kernel, args, kwargs, self)

    def stand_in(self, tensor: Any, kernel: str, parameter: str) -> Any:
        torch = self.torch
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise InputError("a kernel cannot be called under the transforms of torch.func")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InputError("a sparse or nested tensor has no strides for a kernel to follow")
        if tensor.is_meta:
            raise InputError("a meta tensor has no memory")
        if tensor._is_zerotensor():
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == 0:
            raise InputError("its storage has been freed")
        if dtype := substitute_dtype(tensor.dtype, kernel, parameter):
            return tensor.view(torch.uint8) if dtype == "u8" else tensor.float()
        return tensor.resolve_neg()

    def seed(self, like: Any, kernel: str) -> int:
        torch = self.torch
        if not like.is_cuda:
            return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        with torch.cuda.device(like.device):
            if torch.cuda.is_current_stream_capturing():
                raise no_seed(kernel, "a graph would replay the one drawn now")
        # The GPU's generator is a seed and an offset on the host, so this waits for no kernel.
        generator = torch.cuda.default_generators[like.device.index]
        with self.generator_lock:
            offset = generator.get_offset()
            generator.set_offset(offset + 4)
        state = f"{generator.initial_seed()} {offset}".encode()
        return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little") >> 1


class TorchWrapper(Dlpack):
    """A subclass that defines its own operations, such as FakeTensor or DTensor."""

    exchanges = False

    def export(self, tensor: Any, stream: int) -> Any:
        raise InputError(
            f"a {type(tensor).__name__} is more than its memory; "
            "pass a plain tensor, or use kiln.torch.custom_op"
        )


class Jax(Dlpack):
    """Its arrays go through XLA, which alone knows their stream."""

    exchanges = False
    traces = True

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return importlib.import_module("kiln._xla").call(kernel, args, kwargs)


def adapter_for(value: Any) -> Dlpack | None:
    """Asked once for each type."""
    if isinstance(value, Spec):
        return Described()
    if is_a(value, "jax", "Array") or is_a(value, "jax.core", "Tracer"):
        return Jax()
    if is_a(value, "torch", "Tensor"):
        is_plain = type(value).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__
        return Torch() if is_plain else TorchWrapper()
    for adapter, *kind in [
        (Masked, "numpy.ma", "MaskedArray"),
        (Numpy, "numpy", "ndarray"),
        (Cupy, "cupy", "ndarray"),
    ]:
        if is_a(value, *kind):
            return adapter()
    return Dlpack() if is_tensor(value) else None
