"""The manual's C++ excerpts compile. test_manual.py runs the tutorial's whole programs."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("KILN_BUILD_DIR", ROOT / "build"))
HEADERS = ["kiln.h", "dsl/cuda.h", "dsl/online_softmax.h", "kernels/attention.h", "kernels/gemm.h"]

# What each page's excerpts leave to the reader.
DECLARATIONS = {
    "README": ["Stream stream", "TensorView a, b, c"],
    "cute": ["Value m, n", "int k", "Tensor c, tCrA, tCrB"],
    "explicit": [
        "Value m, n, k",
        "Tensor x, weight, a, b, bias, before, after",
        "Epilogue epilogue",
    ],
    "gradients": [
        "Value a, b, dy",
        "void softmax(Tensor, int), softmax_backward(Tensor, Tensor, int)",
    ],
    "kernels": ["Stream stream", "TensorView x, weight, y"],
    "runtime": [
        "Stream stream",
        "void* pointer",
        "int64_t rows",
        "TensorView x, weight, y, largest_x",
        "Kernel linear",
        "Value tile, n",
        "Tensor from, to",
        "std::string source",
    ],
    "schedules": ["int64_t size", "Value tiles, q", "Var out", "Tensor k, v, result"],
    "simulator": ["Kernel kernel", "Array x"],
    "targets": [
        "Value steps, i, j",
        "Pipeline ab",
        "TensorMemory acc",
        "Tensor c",
        "Barriers summed",
    ],
    "tuning": ["Value n"],
}


def translate(page):
    """A namespace with the excerpts' functions, and a function for each one's other lines."""
    text = page.read_text()
    yield f"namespace {page.stem}_page {{\nusing namespace kiln;\nusing namespace kiln::kernels;"
    yield from (f"extern {declaration};" for declaration in DECLARATIONS.get(page.stem, []))
    for block in re.finditer(r"^```cpp\n(?!--8<--)(.*?)^```", text, re.M | re.S):
        line = text.count("\n", 0, block.start(1)) + 1
        code = re.sub(r"^(#include.*| *\.\.\.)$", "", block[1], flags=re.M)
        end = code.rfind("\n}\n") + 3 if "\n}\n" in code and "\nfor " not in code else 0
        yield f'#line {line} "{page}"\n{code[:end]}void excerpt_{line}() {{ {code[end:]}}}'
    yield "}"


def test_each_excerpt_compiles():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    pages = [page for page in pages if "```cpp" in page.read_text()]
    lines = ["#include <cmath>", *(f"#include <kiln/{header}>" for header in HEADERS)]
    lines += [line for page in pages for line in re.findall(r"^#include.*", page.read_text(), re.M)]
    lines += [line for page in pages for line in translate(page)]
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{BUILD}/include", "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
