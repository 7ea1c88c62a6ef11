"""A set of kernels."""

from collections.abc import Iterator

from kiln._core import Kernel


class Module:
    """Kernels by name: `module.softmax` or `module["softmax"]`. Iterating gives the names."""

    def __init__(self, kernels: list[Kernel]) -> None:
        vars(self).update({kernel.name: kernel for kernel in kernels})

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(f"there is no kernel '{name}'; the module has {list(self)}")

    def __getitem__(self, name: str) -> Kernel:
        kernel: Kernel = vars(self)[name]
        return kernel

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __repr__(self) -> str:
        return f"<kernels {', '.join(self)}>"
