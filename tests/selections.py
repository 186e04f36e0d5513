#!/usr/bin/env python3
"""Runs the Rust tests that tests/selections.toml names, so that renaming a test cannot drop it unnoticed.

usage: tests/selections.py run SELECTION [SKIPPED_SELECTION]... -- cargo test ARGUMENT... [-- OPTION...]
       tests/selections.py check SELECTION... -- cargo test ARGUMENT...

`run` runs the tests of the first selection that are in none of the others. It fails if that leaves none, or if an entry
of the first selection matches no test.
`check` runs no test. It fails if any entry in the table matches no test, or if an ignored test is in none of the given
selections.
"""

import os
import re
import subprocess
import sys
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

Selection = dict[str, list[str]]
TABLE: dict[str, Selection] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


class Test(NamedTuple):
    binary: str
    name: str
    is_ignored: bool
    reason: str | None

    def matches(self, key: str, entry: str) -> bool:
        has_path = fnmatchcase(f"{self.binary}::{self.name}::", f"{entry}::*")
        return {
            "tests": has_path and not self.is_ignored,
            "ignored": has_path and self.is_ignored,
            "reasons": self.reason == entry,
            "except": has_path,
        }[key]

    def is_in(self, selection: str) -> bool:
        keys = {key for key, entries in TABLE[selection].items() for entry in entries if self.matches(key, entry)}
        return bool(keys) and "except" not in keys


def list_tests(cargo: list[str], *options: str) -> dict[tuple[str, str], str | None]:
    """Maps each test's binary and name to the reason in its `#[ignore]`, if it has one."""
    # `--list` leaves the reasons out. With `--bench`, the harness runs no test and reports each with its reason.
    command = [*cargo, "--", "--bench", "--color=never", *options]
    plain = os.environ | {"CARGO_TERM_COLOR": "never", "CARGO_TERM_QUIET": "false", "CARGO_TERM_VERBOSE": "false"}
    found, binary = {}, ""
    with subprocess.Popen(command, env=plain, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            if started := re.match(r" +Running .*/(\w+)-[0-9a-f]+(\.exe)?\)$", line):
                binary = started[1]
            elif test := re.match(r"test (\S+).* \.\.\. ignored(?:, (.*))?$", line):
                found[binary, test[1]] = test[2]
            elif not re.match(r"$|running \d+ test|test result: ok| +Finished ", line):
                print(line, end="", file=sys.stderr)
    if process.returncode != 0:
        sys.exit(f"FAILED: could not list the tests of `{' '.join(cargo)}`")
    return found


def require_matches(selections: list[str], tests: list[Test]) -> None:
    unmatched = [
        f"FAILED: in tests/selections.toml, {entry!r} in `{key}` of [{selection}] matches no test"
        for selection in selections
        for key, entries in TABLE[selection].items()
        for entry in entries
        if not any(test.matches(key, entry) for test in tests)
    ]
    if unmatched:
        sys.exit("\n".join(unmatched))


def check(selections: list[str], tests: list[Test]) -> None:
    require_matches(list(TABLE), tests)
    ignored = [test for test in tests if test.is_ignored]
    unselected = [
        f"FAILED: {test.binary}::{test.name} is ignored ({test.reason or 'no reason'}), and nothing runs it"
        for test in ignored
        if not any(map(test.is_in, selections))
    ]
    if unselected:
        sys.exit("\n".join([*unselected, f"In tests/selections.toml, add such tests to one of: {', '.join(selections)}"]))
    print(f"ok: each of the {len(ignored)} ignored tests is in a selection")


def run(selection: str, skipped: list[str], tests: list[Test], command: list[str]) -> None:
    require_matches([selection], tests)
    names = [test.name for test in tests if test.is_in(selection) and not any(map(test.is_in, skipped))]
    # Given no names, the harness would run every test.
    if not names:
        sys.exit(f"FAILED: no test of the selection {selection} is left to run")
    print(f"selection {selection}: {len(names)} tests", flush=True)
    os.execvp(command[0], [*command, "--include-ignored", "--exact", *names])


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words before the first `--`, and those after it."""
    at = [*words, "--"].index("--")
    return words[:at], words[at + 1 :]


def main() -> None:
    selections, command = split(sys.argv[2:])
    if not selections or not command or sys.argv[1] not in ("run", "check"):
        sys.exit(__doc__)
    if unknown := [name for name in selections if name not in TABLE]:
        sys.exit(f"FAILED: tests/selections.toml has no selection {', '.join(unknown)}")
    cargo, options = split(command)
    ignored = list_tests(cargo, "--ignored")
    tests = [Test(*test, test in ignored, ignored.get(test)) for test in list_tests(cargo)]
    if sys.argv[1] == "check":
        check(selections, tests)
    else:
        run(selections[0], selections[1:], tests, [*cargo, "--", *options])


if __name__ == "__main__":
    main()
