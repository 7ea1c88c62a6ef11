"""An author's own file, and the cache of what is compiled from it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import BUILD

SOURCE = """
#include <kiln/kiln.h>
#include "helper.h"
using namespace kiln;
const Kernel shift = define("add", [](Tensor x) {
  Tensor y = output({4}, f32);
  launch({}, [&] { store(y.tile({4}, {0}), load(x.tile({4}, {0})) + OFFSET); });
  return y;
}, {"x"});
"""
X = np.arange(4, dtype=np.float32)


@pytest.fixture
def shift(library, monkeypatch):
    """Runs the kernel, named as one in the library is, from a file with an awkward name."""
    monkeypatch.setenv("KILN_CACHE_DIR", str(library.folder / "cache"))
    name = "my $(file); 'a'.cpp"
    (library.folder / name).write_text(SOURCE)
    (library.folder / "helper.h").write_text("#define OFFSET 123")
    return lambda: library.run("add", X, "--load", name)[0]


def test_nothing_is_compiled_twice_and_nothing_is_stale(library, shift, monkeypatch):
    compiler = library.folder / "counting compiler"
    compiler.write_text('#!/bin/sh\necho >> compilations\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    written = set()

    def counts():
        """How often the host's compiler ran, and how many entries were ever written."""
        for entry in library.folder.glob("cache/*/*.entry"):
            written.add(entry.stat().st_ino)
            # A second name keeps the file's number from being used again.
            kept = library.folder / f"kept-{entry.stat().st_ino}"
            if not kept.exists():
                kept.hardlink_to(entry)
        return len((library.folder / "compilations").read_text()), len(written)

    assert (shift(), counts()) == (123, (1, 2))
    assert (shift(), counts()) == (123, (1, 2))
    (library.folder / "helper.h").write_text("#define OFFSET 1234")
    # The first edit also precompiles Kiln's header.
    assert (shift(), counts()) == (1234, (3, 5))

    assert len(library("cache", "list").stdout.splitlines()) == 4
    for file in library.folder.glob("cache/*/*.entry"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert (shift(), counts()) == (1234, (4, 7))
    assert "removed 4 entries" in library("cache", "clear").stdout
    assert not library("cache", "list").stdout


def test_an_edit_reads_a_precompiled_header_and_is_never_stale(library, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(library.folder / "cache"))
    (library.folder / "k.cpp").write_text(SOURCE)
    for offset, headers in (1, 0), (2, 1), (3, 1):
        (library.folder / "helper.h").write_text(f"#define OFFSET {offset}")
        assert library.run("add", X, "--load", "k.cpp")[0] == offset
        assert len(list(library.folder.glob("cache/*/*.gch"))) == headers
    # A damaged one is passed over or made again.
    next(library.folder.glob("cache/*/*.gch")).write_bytes(b"")
    (library.folder / "helper.h").write_text("#define OFFSET 4")
    assert library.run("add", X, "--load", "k.cpp")[0] == 4
    library("cache", "clear")
    assert not list(library.folder.glob("cache/*/*"))


def test_a_file_from_windows_loads_and_names_its_lines(library):
    text = "\ufeff" + SOURCE.lstrip().replace('#include "helper.h"', "#define OFFSET 5")
    for last in ("", "// An edit.", "int x = ;"):
        (library.folder / "my k.cpp").write_text(text + last, newline="\r\n")
        if "int" not in last:
            assert library.run("add", X, "--load", "my k.cpp")[0] == 5
    lines = library("list", "--load", "my k.cpp", status=2).stderr.splitlines()
    assert lines[1].startswith("  my k.cpp:9:9: error")


def test_processes_that_share_a_cache_build_a_file_once(library, shift, monkeypatch):
    compiler = library.folder / "counting compiler"
    compiler.write_text('#!/bin/sh\necho >> compilations\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: library("list", "--load", "my $(file); 'a'.cpp"), range(4)))
    assert (library.folder / "compilations").read_text() == "\n"


def test_a_new_project_replaces_nothing(library):
    library("new", "my project")
    assert library("list", "--load", "my project/kernel.cpp").stdout == "axpy(x, y, a=1)\n"
    flags = (library.folder / "my project/compile_flags.txt").read_text().splitlines()
    subprocess.check_call(["c++", *flags, "-fsyntax-only", library.folder / "my project/test.cpp"])
    (library.folder / "my project/kernel.cpp").unlink()
    library.refuses("new", "my project", cause="test.cpp exists already")
    assert not (library.folder / "my project/kernel.cpp").exists()


def test_a_value_captured_at_run_time_is_part_of_the_key(library, shift, monkeypatch):
    helper = '#include <cstdlib>\n#define OFFSET std::atoi(std::getenv("OFFSET"))'
    (library.folder / "helper.h").write_text(helper)
    for offset in (123, 1234, 123):
        monkeypatch.setenv("OFFSET", str(offset))
        assert shift() == offset


def test_processes_fill_one_cache_at_once(library, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(library.folder / "cache"))
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda _: library("compile", "add", "f32[9]", "f32[9]").stdout, range(6))
    assert len(set(texts)) == 1
    assert len(library("cache", "list").stdout.splitlines()) == 1


def test_a_cache_that_cannot_be_written_costs_one_warning(library, monkeypatch):
    (library.folder / "file").touch()
    monkeypatch.setenv("KILN_CACHE_DIR", str(library.folder / "file/cache"))
    words = ["add", "f32[8]", "f32[8]", "+", "add", "f16[8]", "f16[8]"]
    assert library("compile", *words, "--emit", "bundle", "-o", "a").stderr.count("warning") == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("int x = ;", "bad.cpp:1:"),
        ("int x;", "defines no kernels"),
        (SOURCE.replace('{"x"}', '{"x", "y"}'), "bad.cpp:"),
        (SOURCE + 'const Kernel again = define("add", [] {}, {});', "two kernels are named 'add'"),
    ],
    ids=["syntax", "empty", "names", "twice"],
)
def test_a_bad_source_is_named(library, source, cause):
    (library.folder / "bad.cpp").write_text(source)
    (library.folder / "helper.h").write_text("#define OFFSET 1")
    assert cause in library("list", "--load", "bad.cpp", status=2).stderr


def test_the_assembler_speaks_only_through_warnings_however_many_the_launches(library):
    (library.folder / "k.cpp").write_text("""#include <kiln/kiln.h>
    using namespace kiln;
    const Kernel twice = define("twice", [](Tensor a, Tensor c) {
      for (int i = 0; i < 2; ++i)
        launch({.warps = 4}, [&] {
          Var acc = zeros({64, 64}, f32);
          for (Value k : range(a.dim(1) / 64)) {
            acc = mma(a.tile({64, 64}, {0, k}), a.tile({64, 64}, {k, 0}), acc);
            print("step {}", {k});
          }
          store(c.tile({64, 64}, {0, 0}), acc);
        });
    }, {"a", "c"});""")
    words = ["twice", "bf16[512,512]", "f32[64,64]", "--load", "k.cpp", "--target", "sm_90a"]
    lines = library("compile", *words, "--emit", "cubin", "-o", "a").stderr.splitlines()
    assert lines
    assert all(line.startswith("warning: ") and "k.cpp:9: print" in line for line in lines)


def test_a_shared_library_is_checked_before_it_runs(library):
    (library.folder / "k.cpp").write_text(SOURCE.replace('#include "helper.h"', "#define OFFSET 5"))
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{BUILD}/include", "k.cpp", "-o", "k.so"]
    subprocess.check_call(["c++", *flags], cwd=library.folder)
    assert library.run("add", X, "--load", "k.so")[0] == 5

    whole = (library.folder / "k.so").read_bytes()
    for content, cause in [
        (whole.replace(b"kiln-abi 2", b"kiln-abi 1"), "was built for 'kiln-abi 1"),
        (whole[: len(whole) // 2], "truncated"),
        (b"\x93NUMPY", "some other kind of file"),
    ]:
        (library.folder / "k.so").write_bytes(content)
        library.refuses("list", "--load", "k.so", cause=cause)


def test_a_missing_compiler_is_named(library, monkeypatch):
    (library.folder / "k.cpp").write_text(SOURCE)
    monkeypatch.setenv("CXX", "no-such-compiler; true")
    library.refuses("list", "--load", "k.cpp", cause="not a program")


def test_a_name_that_the_file_lacks_is_not_taken_from_the_library(library):
    (library.folder / "k.cpp").write_text(SOURCE.replace('"add"', '"ad"'))
    (library.folder / "helper.h").write_text("#define OFFSET 1")
    x = library.save("x.npy", X)
    for words in (
        ["run", "add", x, x, "-o", "y.npy"],
        ["compile", "ad", x, "+", "add", x, x, "--emit", "bundle", "-o", "y.kiln"],
        ["bench", "ad", x, "--against", "add"],
        ["tune", "add", x, x],
        ["profile", "add", x, x],
    ):
        library.refuses(*words, "--load", "k.cpp", cause="'add'; k.cpp has ad\n  for the library's")
    assert library("list", "--load", "k.cpp").stdout == "ad(x)\n"
    assert np.array_equal(library.run("library.add", X, X, "--load", "k.cpp"), 2 * X)


def test_an_output_that_is_left_unwritten_is_a_finding_on_any_device(library):
    (library.folder / "k.cpp").write_text(SOURCE.replace("output({4}", "output({6}"))
    (library.folder / "helper.h").write_text("#define OFFSET 1")
    words = ["run", "add", library.save("x.npy", X), "-o", "y.npy", "--load", "k.cpp"]
    for device in ([], ["--device", "sim"]):
        message = library(*words, *device, status=3).stderr
        assert message.startswith("uninitialized: the kernel never writes output 0[4]")
    assert not (library.folder / "y.npy").exists()
