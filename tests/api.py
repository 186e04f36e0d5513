#!/usr/bin/env python3
"""Compares the public API with docs/api.txt. With --update, adds what is new there. It never removes an entry.

It reads what `cargo doc --all-features` and `cargo build` have made.
"""

import ast
import html
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LISTING = ROOT / "docs/api.txt"


def squeeze(code: str) -> str:
    """Puts code on one line, however it was wrapped."""
    code = re.sub(r"([(<]) ", r"\1", " ".join(code.split()))
    return re.sub(r",? ([)>])", r"\1", code).rstrip(",")


def crate(folder: str) -> Iterator[str]:
    def text(markup: str) -> str:
        return squeeze(html.unescape(re.sub("<[^>]*>", "", markup.replace("<div", " <div").replace("ⓘ", ""))))

    def headers(markup: str) -> Iterator[tuple[str, str]]:
        found = re.findall(r'<section id="([^"]*)"(?:(?!</section>).)*?class="code-header">(.*?)</h[34]>', markup, re.DOTALL)
        return ((anchor, text(header)) for anchor, header in found)

    for page in (ROOT / "target/doc" / folder).glob("*.*.html"):
        kind, name = page.stem.split(".")
        # The standard library's blanket implementations are left out, since every type has them.
        markup = page.read_text().split('id="blanket-implementations"')[0]
        declaration = text(re.findall(r'<pre class="rust item-decl">(.*?)</pre>', markup, re.DOTALL)[0])
        yield declaration.split(" {")[0]
        if name in ("f16", "bf16", "Result"):
            continue
        markup = re.sub(r'<h2 id="deref-methods.*?(?=<h2 id=)', "", markup, flags=re.DOTALL)
        is_in_trait_impl = False
        for anchor, header in headers(markup):
            if anchor.startswith("impl-"):
                is_in_trait_impl = "-for-" in anchor
                # The traits that start with `Variant` are strum's, which is no part of the promise.
                if is_in_trait_impl and not re.search(r"!|Freeze|UnsafeUnpin|UnwindSafe|Structural|impl Variant", header):
                    yield header
            elif not is_in_trait_impl or anchor.startswith("associatedtype"):
                # Rustdoc shows how a constant is worked out if that is short, which is no part of its declaration.
                yield f"{name}: {header.split(' = ')[0] if anchor.startswith('associatedconstant') else header}"
        if kind == "trait" and "Sealed" not in declaration:
            # All required methods are one entry, since adding one would break the trait's implementers.
            yield f"{name} requires {', '.join(sorted(re.findall(r'<section id=.tymethod.([a-z_]+)', markup)))}"


def rust() -> Iterator[str]:
    yield from crate("anyccl")
    yield from (f"feature {name}" for name in tomllib.loads((ROOT / "Cargo.toml").read_text())["features"])


def cudarc() -> Iterator[str]:
    yield from crate("anyccl_cudarc")


def c() -> Iterator[str]:
    header = re.sub("//.*", "", (ROOT / "bindings/c/include/anyccl.h").read_text())
    yield from re.findall(r"^#define \w+ .+", header, re.MULTILINE)
    yield from re.findall(r"^(static inline .*) \{", header, re.MULTILINE)
    header = re.sub(r"^#.*", "", header.split("ANYCCL_H_HELPERS")[0], flags=re.MULTILINE).replace('extern "C" {', "")
    structs = r"typedef struct (\w+) \{(.*?)\} \w+;"
    for name, fields in re.findall(structs, header, re.DOTALL):
        yield from (f"{name} field {at}: {squeeze(field)}" for at, field in enumerate(fields.split(";")[:-1]))
    yield from map(squeeze, re.sub(structs, "", header, flags=re.DOTALL).split(";")[:-1])


def python() -> Iterator[str]:
    def signature(function: ast.FunctionDef, owner: str) -> Iterator[str]:
        # Each parameter has its own entry, since adding one that has a default breaks no program.
        given, name = function.args, owner + function.name
        positional = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(positional) - len(given.defaults)) + [*given.defaults, *given.kw_defaults]
        parameters = list(zip([*positional, *given.kwonlyargs], defaults, strict=True))
        required = ", ".join(parameter.arg for parameter, default in parameters if not default)
        returns = ast.unparse(function.returns) if function.returns else ""
        yield " ".join([*(f"@{ast.unparse(it)}" for it in function.decorator_list), f"{name}({required}) -> {returns}"])
        for at, (parameter, default) in enumerate(parameters):
            if parameter.annotation:
                place = at if at < len(positional) else "keyword"
                yield f"{name} {place}: {ast.unparse(parameter)}" + (f" = {ast.unparse(default)}" if default else "")

    def members(body: list[ast.stmt], owner: str, hidden: str) -> Iterator[str]:
        for node in body:
            if isinstance(node, ast.ClassDef) and not re.match(hidden, node.name):
                yield f"class {node.name}({', '.join(map(ast.unparse, node.bases))})"
                yield from members(node.body, f"{node.name}.", "_(?!_enter|_exit)")
            elif isinstance(node, ast.FunctionDef) and not re.match(hidden, node.name):
                yield from signature(node, owner)
            elif isinstance(node, ast.AnnAssign) and not re.match(hidden, ast.unparse(node.target)):
                yield f"{owner}{ast.unparse(node.target)}: {ast.unparse(node.annotation)}"
            elif isinstance(node, ast.Assign) and owner and not re.match(hidden, name := ast.unparse(node.targets[0])):
                yield f"{owner}{name}"

    def unexported(body: list[ast.stmt]) -> str:
        """A pattern for the names that a module's `__all__` leaves out."""
        exported = next(ast.literal_eval(node.value) for node in body if isinstance(node, ast.Assign))
        return f"(?!({'|'.join([*exported, '__version__'])})$)"

    modules = {file.stem: ast.parse(file.read_text()).body for file in (ROOT / "bindings/python/anyccl").glob("*.py")}
    torch = modules.pop("torch")
    recovery = ast.parse((ROOT / "bindings/python/anyccl/_torch/recovery.py").read_text()).body
    yield from (f"torch: {entry}" for entry in members(torch + recovery, "", unexported(torch)))
    for body in modules.values():
        yield from members(body, "", unexported(modules["__init__"]))


def go() -> Iterator[str]:
    folder = ROOT / "bindings/go"
    yield (folder / "go.mod").read_text().splitlines()[0]
    code = re.sub("//.*", "", "".join(file.read_text() for file in folder.glob("*.go") if "_test" not in file.name))
    yield from re.findall(r"^(func (?:\(\w+ \*?[A-Z]\w*\) )?[A-Z].*?) \{(?: .*\})?$", code, re.MULTILINE)
    yield from re.findall(r"^((?:type|const) [A-Z].*?)(?: \{)?$", code, re.MULTILINE)
    for owner, block in re.findall(r"^(const|type [A-Z]\w*) (?:\(|\w+ \{)$(.*?)^[)}]", code, re.MULTILINE | re.DOTALL):
        # Each line of a union of types is an entry, since adding a line breaks no program.
        lines = re.findall(r"^\t([A-Z].*|.* \| .*)", block, re.MULTILINE)
        yield from (f"{owner}: {squeeze(line.removesuffix(' |').strip())}" for line in lines)


def command() -> Iterator[str]:
    def help_of(*words: str) -> str:
        return subprocess.check_output([ROOT / "target/debug/anyccl", *words, "-h"], text=True)

    for name in set(re.findall(r"^  ([a-z]+)  ", help_of(), re.MULTILINE)) - {"help"}:
        yield name
        for flags in re.findall(r"^ +((?:-\w, )?--\S+)", help_of(name), re.MULTILINE):
            yield from (f"{name} {flag}" for flag in flags.split(", "))


def setting() -> Iterator[str]:
    # A unit test keeps the table in docs/settings.md equal to the code.
    yield from re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)


def main() -> None:
    present = {f"{part.__name__}: {entry}" for part in (rust, cudarc, c, python, go, command, setting) for entry in part()}
    listed = set(LISTING.read_text().splitlines())
    if "--update" in sys.argv:
        listed |= present
        LISTING.write_text("".join(f"{entry}\n" for entry in sorted(listed)))
    complaints = [f"gone or changed, which would break programs: {entry}" for entry in sorted(listed - present)]
    complaints += [f"new; if it is to stay for good, run tests/api.py --update: {entry}" for entry in sorted(present - listed)]
    if complaints:
        sys.exit("\n".join(complaints))
    print(f"ok: {len(listed)} entries")


if __name__ == "__main__":
    main()
