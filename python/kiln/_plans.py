"""A kernel's parameters and launch plan, for the frameworks that compile calls to it."""

from typing import NamedTuple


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
