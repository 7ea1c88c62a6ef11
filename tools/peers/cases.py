"""A case, as `kiln bench` spells it: a kernel's name, descriptions of tensors, and settings."""

import ast
import re
from dataclasses import dataclass
from typing import Any

import torch

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i32": torch.int32,
    "i64": torch.int64,
}
DESCRIPTION = re.compile(rf"({'|'.join(DTYPES)})\[([\d,]*)\](T?)")


@dataclass(frozen=True)
class Case:
    kernel: str
    words: tuple[str, ...]

    @staticmethod
    def parse(line: str) -> "Case":
        kernel, *words = line.split()
        return Case(kernel, tuple(words))

    def settings(self) -> dict[str, Any]:
        pairs = (word.split("=", 1) for word in self.words if "=" in word)
        return {key: DTYPES.get(text) or ast.literal_eval(text.capitalize()) for key, text in pairs}

    def inputs(self, device: str) -> list[Any]:
        """Normal floats, and integers that are valid indices on any axis of the floats."""
        described = [_parse_description(word) for word in self.words if "=" not in word]
        extents = [n for dtype, shape, _ in described if dtype.is_floating_point for n in shape]
        tensors = []
        for dtype, shape, transposed in described:
            stored = [*shape[:-2], *shape[:-3:-1]] if transposed else shape
            tensor = torch.empty(stored, dtype=dtype, device=device)
            if dtype.is_floating_point:
                tensor.normal_()
            else:
                tensor.random_(min(extents, default=100))
            tensors.append(tensor.mT if transposed else tensor)
        return tensors


def _parse_description(word: str) -> tuple[Any, list[int], bool]:
    match = DESCRIPTION.fullmatch(word)
    if not match:
        raise ValueError(f"'{word}' is not a description such as bf16[64,128]")
    return DTYPES[match[1]], [int(n) for n in match[2].split(",") if n], bool(match[3])
