"""`Finding` and `Report`, and how they look in a terminal."""

import collections
import dataclasses
import json
import re
import textwrap
from collections.abc import Iterable

from lazyres._check.advice import Advice, Fix, with_fields_together
from lazyres._runtime.errors import ResourceError
from lazyres._stored import public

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
ALIKE = 3

_WIDTH = 96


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
        return _entry([self])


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
    #: The start methods under which workers ran.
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
        count = {0: "no problems", 1: "1 problem"}.get(len(problems), f"{len(problems)} problems")
        ran = f"Workers ran under {listed(self.start_methods)}." if self.start_methods else ""
        parts = [f"lazyres check: {count}. {ran or 'No workers ran.'}"]
        parts += map(_entry, problems.values())
        if self.notes:
            parts.append("\n".join(_wrapped(f"Note: {note}", "") for note in self.notes))
        return "\n\n".join(parts)

    __repr__ = __str__  # what a notebook shows


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def finding(code: str, path: str, message: str, fix: Advice) -> Finding:
    """The only way for a rule to make one, so that its fix is one of those in `advice`."""
    return Finding(code, path, message, fix)


def _place_in_report(finding: Finding) -> tuple[int, int, int]:
    """`adopt` refuses a dataset until all its other handles are safe, so their fixes come first."""
    code, fix = CODES.index(finding.code), Fix.of(finding.fix)
    if fix in (Fix.GLOBAL, Fix.STAND_IN):
        return code, 0, 0
    if fix is Fix.FIELD:
        return code, 1, -finding.path.count(".")  # helper objects before their holder
    return code, 2 if fix in (Fix.ADOPT, Fix.SEND_LAMBDAS) else 1, 0


def with_whole_fixes(findings: list[Finding]) -> list[Finding]:
    together = with_fields_together([each.fix for each in findings])
    return [dataclasses.replace(each, fix=together.get(each.fix, each.fix)) for each in findings]


def condensed(findings: Iterable[Finding]) -> list[Finding]:
    """The findings in the order of `CODES`, with only the first few of those that are alike."""
    unique = sorted(dict.fromkeys(findings), key=_place_in_report)
    groups = collections.defaultdict(list)
    for each in unique:
        without_indices = re.sub(r"\[.*?\]", "[]", each.path)
        groups[each.code, without_indices, each.message].append(each)
    kept = []
    for group in groups.values():
        if len(group) > ALIKE:
            last = group[ALIKE - 1]
            more = f"{last.message}\nThere are more like it, such as {group[-1].path}."
            group[ALIKE - 1 :] = [dataclasses.replace(last, message=more)]
        kept += group
    return kept


def _entry(findings: list[Finding]) -> str:
    first = findings[0]
    lines = [f"{first.path}  [{', '.join(dict.fromkeys(f.code for f in findings))}]"]
    for finding in findings:
        lines += [_wrapped(line, "  ") for line in finding.message.splitlines()]
    return "\n".join([*lines, "  Fix:", textwrap.indent(first.fix, "    ")])


def _wrapped(line: str, indent: str) -> str:
    if line.startswith(" "):  # a line of a stack, or an error's own text
        return indent + line
    return textwrap.fill(
        line,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
