"""A kernel's parameters, launch plan and backward call, for the frameworks."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from kiln._errors import InputError


class Parameter(NamedTuple):
    name: str
    kind: str  # tensor, int, float, bool or dtype
    has_default: bool


class Expression(NamedTuple):
    op: str
    a: int
    b: int
    c: int
    value: int


class Plan(NamedTuple):
    expressions: list[tuple[str, int, int, int, int]]
    guards: list[int]
    output_shapes: list[list[int]]
    written: list[str]  # The inputs that the kernel writes.


class Source(NamedTuple):
    """What a parameter of a backward kernel takes; see runtime/pairing.h."""

    name: str
    kind: str  # argument, gradient, output, want or setting
    number: int
    has_default: bool
    forward_default: Any  # Of an argument. The backward kernel's own may differ.


class Pairing(NamedTuple):
    sources: list[Source]
    gradients: list[str]  # The parameters that the backward kernel's outputs are the gradients of.
    is_bundled: bool  # Then it has code only for the call that has and wants every gradient.

    def kept(self, arguments: dict[str, Any], results: Sequence[Any]) -> dict[str, Any]:
        """The backward kernel's arguments that come from the forward call."""
        kept = {s.name: arguments.get(s.name) for s in self.sources if s.kind == "argument"}
        outputs = (s for s in self.sources if s.kind == "output" and s.number < len(results))
        return kept | {s.name: results[s.number] for s in outputs}

    def call(
        self,
        backward: Callable[..., Any],
        kept: dict[str, Any],
        grads: Sequence[Any],
        zeros: Callable[[int], Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        """The `wanted` gradients. `zeros` stands in for a gradient that is None, if it must."""
        arguments = dict(kept)
        for name, kind, number, has_default, forward_default in self.sources:
            if kind == "argument" and arguments.get(name) is None:
                arguments[name] = forward_default
            elif kind == "gradient" and number < len(grads):
                is_needed = grads[number] is None and (self.is_bundled or not has_default)
                arguments[name] = zeros(number) if is_needed else grads[number]
            elif kind == "want" and not self.is_bundled:
                arguments[name] = name.removeprefix("want_") in wanted
            elif name == "share_gradients" and not self.is_bundled:
                arguments[name] = True
        results = backward(**arguments)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != len(self.gradients):
            raise InputError(f"a backward kernel gave {len(results)} outputs for {self.gradients}")
        return {
            name: results[result.shape[1]] if str(result.dtype).endswith("bool") else result
            for name, result in zip(self.gradients, results, strict=True)
            if name in wanted
        }
