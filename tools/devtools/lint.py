"""The formatters and linters, on every file that git does not ignore, or on the given ones."""

import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devtools.shell import BUILD, ROOT, DevError, capture, job_count, run


def project_files(given: list[str]) -> list[Path]:
    wanted = [Path(name).resolve() for name in given]
    listed = capture("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *wanted)
    files = [ROOT / name for name in listed.stdout.split("\0") if (ROOT / name).is_file()]
    if not files:
        raise DevError(listed.stderr.strip() or "there is no such file in the project")
    return files


def cpp_files(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix in (".h", ".cpp", ".cu")]


def python_files(files: list[Path]) -> list[Path]:
    def is_script(file: Path) -> bool:
        return not file.suffix and file.read_bytes().startswith(b"#!/usr/bin/env python")

    return [file for file in files if file.suffix in (".py", ".pyi") or is_script(file)]


def write_compile_commands(sources: list[Path]) -> Path:
    """One command a file: the build's first, or a user's for a file that only a test compiles.

    The files of a unity build are checked one by one, which shows that each stands alone.
    """
    built = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry for entry in reversed(built)}
    for unity in [file for file in commands if file.parent.name == "Unity"]:
        for name in re.findall(r'#include "(.*)"', unity.read_text()):
            words = shlex.split(commands[unity]["command"])[:-1]
            entry = {"directory": str(BUILD), "file": name, "arguments": [*words, name]}
            commands[Path(name).resolve()] = entry
    flags = ["clang++-22", "-std=c++20", f"-I{ROOT}", f"-I{BUILD}/include"]
    entries = [
        commands.get(source)
        or {"directory": str(BUILD), "file": str(source), "arguments": [*flags, "-c", str(source)]}
        for source in sources
    ]
    folder = BUILD / "lint"
    folder.mkdir(exist_ok=True)
    (folder / "compile_commands.json").write_text(json.dumps(entries))
    return folder


def clang_tidy(sources: list[Path]) -> bool:
    commands = write_compile_commands(sources)

    def passes(source: Path) -> bool:
        result = capture("clang-tidy-22", "--quiet", "-p", commands, source)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    print(f"clang-tidy on {len(sources)} files", flush=True)
    with ThreadPoolExecutor(job_count()) as pool:
        return all(list(pool.map(passes, sources)))


def succeeds(command: list[str], files: list[Path]) -> bool:
    return not files or subprocess.call([*command, *map(str, files)], cwd=ROOT) == 0


def check(given: list[str]) -> None:
    """Runs every checker, so that one run shows all that is wrong."""
    files = project_files(given)
    cpp, python = cpp_files(files), python_files(files)
    typed = [file for file in python if "tests" not in file.relative_to(ROOT).parts]
    results = {
        "clang-format": succeeds(["clang-format-22", "--dry-run", "-Werror"], cpp),
        "ruff format": succeeds(["python3", "-m", "ruff", "format", "--check"], python),
        "ruff": succeeds(["python3", "-m", "ruff", "check"], python),
        "mypy": succeeds(["python3", "-m", "mypy"], typed),
        "clang-tidy": clang_tidy([file for file in cpp if file.suffix == ".cpp"]),
    }
    if failed := [name for name, passed in results.items() if not passed]:
        raise DevError(f"failed: {', '.join(failed)}")


def reformat(given: list[str]) -> None:
    files = project_files(given)
    if cpp := cpp_files(files):
        run("clang-format-22", "-i", *cpp)
    if python := python_files(files):
        run("python3", "-m", "ruff", "check", "-q", "--select=I", "--fix", *python)
        run("python3", "-m", "ruff", "format", *python)
