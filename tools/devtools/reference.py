"""MkDocs hooks, which make the manual's API reference from the headers and the Python sources."""

import ast
import html
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cxxheaderparser.simple import parse_string
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]

# Each page's title, and patterns for its headers. A header goes to the first page that names it.
CPP_PAGES = {
    "c": ("C", ["runtime/c_api.h", "runtime/version.h"]),
    "explicit": (
        "C++: the explicit level",
        [
            f"dsl/{name}.h"
            for name in (
                "pipeline",
                "schedule",
                "threads",
                "tiled",
                "atoms",
                "tensor_memory",
                "launch_control",
                "channel",
            )
        ],
    ),
    "layouts": ("C++: layouts", ["compiler/layout/layout.h", "compiler/layout/algebra.h"]),
    "language": ("C++: the language", ["dsl/core/*.h", "dsl/*.h", "compiler/targets/target.h"]),
    "library": ("C++: the library", ["kernels/*.h"]),
    "runtime": ("C++: the runtime", ["runtime/*.h", "runtime/sim/simulator.h"]),
}
PYTHON_FILES = {
    "kiln": ["__init__.py", "_module.py", "_core.pyi", "_measuring.py", "_errors.py"],
    "kiln.library": ["_library.pyi"],
    **{f"kiln.{name}": [f"{name}.py"] for name in ("attention", "losses", "torch", "transformers")},
}


def prose(text: str | None) -> str:
    """Of a comment. Markdown would take a `<T>` outside backquotes for a tag."""
    plain = re.sub(r"^\s*(///<?|/\*\*|\*/) ?", "", text or "", flags=re.M)
    parts = re.split(r"(`[^`]*`)", re.sub(r"\n\n  ", "\n\n    ", plain))
    return "".join(part if part.startswith("`") else html.escape(part, False) for part in parts)


def signature(function: Any) -> str:
    # The caller's line is a hidden last argument of most functions.
    shown = [p.format() for p in function.parameters if p.type.format() != "Location"]
    result = f"{function.return_type.format()} " if function.return_type else ""
    const = " const" if getattr(function, "const", False) else ""
    return f"{result}{function.name.format()}({', '.join(shown)}){const};"


def function_entries(functions: Iterable[Any], heading: str) -> Iterator[str]:
    overloads: dict[str, list[Any]] = {}
    for function in functions:
        overloads.setdefault(function.name.format(), []).append(function)
    for name, group in overloads.items():
        yield f"{heading} `{name}`"
        yield "\n".join(["```cpp", *map(signature, group), "```"])
        yield from (prose(function.doxygen) for function in group if function.doxygen)


def scope_entries(scope: Any) -> Iterator[str]:
    for enum in scope.enums:
        yield f"### `{enum.typename.format()}`\n\n{prose(enum.doxygen)}"
        yield "\n".join(f"- `{value.name}` {prose(value.doxygen)}" for value in enum.values)
    for each in scope.classes:
        yield f"### `{each.class_decl.typename.format()}`\n\n{prose(each.class_decl.doxygen)}"
        fields = (field for field in each.fields if field.access == "public")
        yield "\n".join(f"- `{f.type.format_decl(f.name)}` {prose(f.doxygen)}" for f in fields)
        methods = [
            m for m in each.methods if m.access == "public" and not (m.deleted or m.destructor)
        ]
        yield from function_entries(methods, "####")
    for alias in scope.using_alias:
        yield f"### `{alias.alias}`\n\nThe type `{alias.type.format()}`. {prose(alias.doxygen)}"
    for variable in scope.variables:
        name = variable.name.format()
        yield f"### `{name}`\n\nA `{variable.type.format()}`. {prose(variable.doxygen)}"
    yield from function_entries((f for f in scope.functions if not f.deleted), "###")
    for name, inner in scope.namespaces.items():
        if name != "detail":
            yield from scope_entries(inner)


def header_entries(path: Path) -> list[str]:
    text = path.read_text()
    if path.name in ("c_api.h", "version.h"):  # Short, and best read as they stand.
        return [f"```c\n{text}```"]
    text = re.sub(r"KILN_API |^#(.*\\\n)*.*", "", text, flags=re.M)
    # These declarations exist only to make the compiler's errors give advice.
    text = re.sub(r"^ *KILN_\w+\([^;]*?(\"[^\"]*\"[^;\"]*)*;", "", text, flags=re.M)
    text = re.sub(r"\nnamespace detail \{\n.*?\n\}  // namespace detail\n", "", text, flags=re.S)
    return list(scope_entries(parse_string(text, filename=str(path)).namespace))


def python_entries(nodes: Iterable[ast.stmt], heading: str) -> Iterator[str]:
    for node in nodes:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
            continue
        yield f"{heading} `{node.name}`"
        if isinstance(node, ast.FunctionDef):
            parameters = re.sub(r"^self(, )?|: Any", "", ast.unparse(node.args))
            yield f"```python\n{node.name}({parameters})\n```"
        yield prose(ast.get_docstring(node))
        if isinstance(node, ast.ClassDef):
            yield from python_entries(node.body, heading + "#")


def exported(name: str) -> list[ast.stmt]:
    """The definitions in a file of the package that users are meant to see."""

    def names_in(file: str) -> list[str]:
        listed = re.search(r"__all__ = (\[.*?\])", (ROOT / "python/kiln" / file).read_text(), re.S)
        return ast.literal_eval(listed[1]) if listed else []

    names = [*names_in("__init__.py"), "Library"] if name.startswith("_") else names_in(name)
    body = ast.parse((ROOT / "python/kiln" / name).read_text()).body
    if name == "_core.pyi":  # Its functions are reached through others of the same names.
        body = [node for node in body if isinstance(node, ast.ClassDef)]
    return [node for node in body if not names or getattr(node, "name", "") in names]


def pages() -> Iterator[tuple[str, list[str]]]:
    seen = {ROOT / "kernels/families.h"}
    for name, (title, patterns) in CPP_PAGES.items():
        parts = [f"# {title}"]
        for path in (path for pattern in patterns for path in sorted(ROOT.glob(pattern))):
            if path not in seen and (entries := header_entries(path)):
                parts += [f"## `<kiln/{path.relative_to(ROOT)}>`", *entries]
            seen.add(path)
        yield name, parts
    parts = ["# Python"]
    for module, files in PYTHON_FILES.items():
        parts.append(f"## `{module}`")
        parts += [entry for file in files for entry in python_entries(exported(file), "###")]
    yield "python", parts


def on_files(files: Any, config: Any) -> None:
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for name, parts in pages():
        files.append(File.generated(config, f"reference/{name}.md", content="\n\n".join(parts)))
