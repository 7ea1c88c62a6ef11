"""C++ that cannot be traced does not compile, and its error's first line says what to write."""

import re
import shutil
import subprocess

import pytest
from conftest import BUILD

ADVICE = {
    "y[thread()] = x[thread()];": "store(",
    "y.tile({4}, {0}) = load(x.tile({4}, {0}));": "store(",
    "y[0] = 1.0;": "store(",
    "y[0] += v;": "atomic_add",
    "load(y[0]) = v;": "`store`",
    "v += 1;": "Var",
    "if (block() == 0) store(y[0], 1);": "`when`",
    "if (v > 0 && v < 4) store(y[0], 1);": "`when`",
    "for (int i = 0; i < x.dim(0); ++i) store(y[i], 1);": "`range`",
    "while (count) count = count - 1;": "`range`",
    "store(y[0], v > 0 ? 1 : 2);": "`where`",
    "load(x.tile({x.dim(0)}, {0}));": "choose_extent",
    "load(x.window({4, v}, {0, 0}));": "choose_extent",
    "zeros({x.dim(0), 4}, f32);": "choose_extent",
    "zeros(x.shape(), f32);": "choose_extent",
    "arange(x.dim(0));": "choose_extent",
    "shared({v}, f32);": "choose_extent",
    # These are right.
    "store(y[0], !v || (count && true) || (false && v) || !count || (v && count));": None,
    "Tensor row = x[0]; row = y[1]; row = {}; v = zeros({}, f32) + zeros({1}, f32);": None,
}


@pytest.mark.parametrize("compiler", [["g++"], ["clang++-22", "-ferror-limit=0"]])
def test_the_first_line_of_an_error_gives_advice(compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"no {compiler[0]}")
    lines = [
        f"void f{i}(Tensor x, Tensor y, Value v, Var& count) {{ {text} }}"
        for i, text in enumerate(ADVICE)
    ]
    source = "\n".join(["#include <kiln/kiln.h>", "using namespace kiln;", "#line 1", *lines])
    command = [*compiler, "-std=c++20", "-fsyntax-only", f"-I{BUILD}/include", "-xc++", "-"]
    log = subprocess.run(command, input=source, capture_output=True, text=True, check=False).stderr
    for line, (text, advice) in enumerate(ADVICE.items(), 1):
        error = re.search(rf"^<stdin>:{line}:\d+: error: (.*)", log, re.MULTILINE)
        assert advice in error[1][:280] if advice else not error, text
