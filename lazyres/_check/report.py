"""`Finding` and `Report`, and how they look in a terminal."""

import dataclasses
import json
import re
import textwrap
from collections.abc import Iterable
from typing import NewType

from lazyres._runtime.errors import ResourceError
from lazyres._stored import public

#: The text of a fix. Only `advice.py` makes one.
Advice = NewType("Advice", str)

CODES = (
    "shared-handle",
    "unpicklable",
    "large-object",
    "duplicate-samples",
    "repeated-randomness",
    "sample-mismatch",
    "worker-error",
    "worker-hang",
    "unsafe-host",
)

#: How many findings to keep whose paths differ only in an index, as those of a ConcatDataset do.
MOST_ALIKE = 3

_LINE_WIDTH = 96


@public
@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that `check` found.

        for finding in lazyres.check(dataset).findings:
            print(finding.code, finding.path, finding.message, finding.fix)

    `code` is its kind, such as "unpicklable". `path` is like "dataset.datasets[1].cfg", and `fix`
    is Python to paste.
    """

    code: str
    path: str
    message: str
    fix: str

    def __str__(self) -> str:
        return _format_problem([self])


@public
@dataclasses.dataclass(frozen=True)
class Report:
    """What `check` found. Print it for the problems and their fixes.

        report = lazyres.check(loader)
        report.raise_if_failed()

    It has the `findings`, the `start_methods` under which workers ran, and `notes` on what was left
    out, and why.
    """

    findings: list[Finding]
    notes: list[str] = dataclasses.field(default_factory=list)
    start_methods: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings

    def raise_if_failed(self) -> None:
        """Raise a `ResourceError` that shows the report, if there is a finding."""
        if self.findings:
            raise ResourceError(str(self))

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        # An open file is both shared and unpicklable. With one fix, that is one problem.
        problems: dict[tuple[str, str], list[Finding]] = {}
        for finding in self.findings:
            problems.setdefault((finding.path, finding.fix), []).append(finding)
        count = "1 problem" if len(problems) == 1 else f"{len(problems) or 'no'} problems"
        ran = "No workers ran."
        if self.start_methods:
            ran = f"Workers ran under {listed(self.start_methods)}."
        paragraphs = [f"lazyres check: {count}. {ran}", *map(_format_problem, problems.values())]
        if self.notes:
            paragraphs.append("\n".join(_wrap(f"Note: {note}", "") for note in self.notes))
        return "\n\n".join(paragraphs)

    __repr__ = __str__  # what a notebook shows


def finding(code: str, path: str, message: str, fix: Advice) -> Finding:
    """Make a rule's finding. The type of `fix` ensures that it comes from `advice.py`."""
    return Finding(code, path, message, fix)


def condensed(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings in the order of `CODES`, and keep only a few of those that are alike."""
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for each in sorted(dict.fromkeys(findings), key=lambda each: CODES.index(each.code)):
        without_indices = re.sub(r"\[.*?\]", "[]", each.path)
        groups.setdefault((each.code, without_indices, each.message), []).append(each)
    kept = []
    for group in groups.values():
        kept += group[:MOST_ALIKE]
        if len(group) > MOST_ALIKE:
            message = f"{kept[-1].message}\nThere are more like it, such as {group[-1].path}."
            kept[-1] = dataclasses.replace(kept[-1], message=message)
    return kept


def listed(words: Iterable[str]) -> str:
    """Join words as in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _format_problem(findings: list[Finding]) -> str:
    """Format findings that have one path and one fix."""
    first = findings[0]
    codes = dict.fromkeys(each.code for each in findings)
    lines = [f"{first.path}  [{', '.join(codes)}]"]
    for each in findings:
        lines += [_wrap(line, "  ") for line in each.message.splitlines()]
    return "\n".join([*lines, "  Fix:", textwrap.indent(first.fix, "    ")])


def _wrap(line: str, indent: str) -> str:
    if line.startswith(" "):  # a line of a stack, or an error's own text
        return indent + line
    return textwrap.fill(
        line,
        _LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
