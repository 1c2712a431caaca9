"""`worker-error`: a library that opens files in C, and so does not see a mounted folder.

Nothing of such a call reaches lazyres. The evidence is what the library says about it.
"""

import os
import re
from collections.abc import Iterator

from lazyres.diagnose import loaders
from lazyres.diagnose.advice import local_copy
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.inspection import graph, methods
from lazyres.diagnose.processes import stacks
from lazyres.diagnose.processes.events import Mark, Outcome
from lazyres.diagnose.report import Finding, finding
from lazyres.mounting import folder
from lazyres.mounting.folder import MARK, TOP, UNSENT, Mount, locate, mounts
from lazyres.retrofit.objects import Node

_NOT_OPENED = re.compile(
    r"no such file|not found|(?:not|n't) exist|(?:unable to|failed to|not|n't|error) (?:open|find)",
    re.IGNORECASE,
)
_MOUNTING = os.path.dirname(folder.__file__)
_DEPTH = 3  # as in {"train": [(path, label), ...]}


def find(evidence: Evidence) -> Iterator[Finding]:
    """One finding for each mount."""
    found: dict[tuple[str, bool], Finding] = {}
    for _, outcome in evidence.trials.outcomes():
        if outcome.failure and outcome.failure.text.startswith(UNSENT):
            fix = loaders.without_processes(evidence.loader)
            found["", False] = finding("unpicklable", "dataset", outcome.failure.text, fix)
        elif unseen := _unseen(evidence, outcome):
            mount, shown = unseen
            message = (
                f"A library or program does not see the mount of {mount.name}. Only Python's own "
                f"file functions, h5py, cv2.imread and torchvision do:\n{shown}"
            )
            fix = local_copy(mount.root, *mount.shown_arguments())
            found.setdefault((mount.root, True), finding("worker-error", "dataset", message, fix))
    yield from found.values()


def explains(evidence: Evidence, outcome: Outcome) -> bool:
    failure = outcome.failure
    return bool(failure and (failure.text.startswith(UNSENT) or _unseen(evidence, outcome)))


def _unseen(evidence: Evidence, outcome: Outcome) -> tuple[Mount, str] | None:
    if (failure := outcome.failure) and _NOT_OPENED.search(failure.text):
        mount = _mount_named(failure.text)
        is_ours = any(frame.file.startswith(_MOUNTING) for frame in failure.frames)
        if not mount and not re.search(r"[/\\]", failure.text) and evidence.inventory.mounted:
            mount = mounts[evidence.inventory.mounted[0][1]]  # sqlite does not say which file
        if mount and not is_ours:
            return mount, f"{stacks.show(failure.frames)}\n{failure}"
    # Some only print a complaint, and give no data.
    for line in filter(_NOT_OPENED.search, outcome.stderr.splitlines()):
        if mount := _mount_named(line):
            return mount, f"  {line[:300]}"
    return None


def _mount_named(text: str) -> Mount | None:
    """That of a path in the text which exists. A path that does not is no library's fault."""
    rest = TOP + text[text.find(MARK) :] if MARK in text else ""
    for end in re.finditer(r"""['"`>)]|[:,;.]?(?:\s|$)""", rest):
        if os.path.exists(path := rest[: end.start()]) and (place := locate(path)):
            return place.mount
    return None


def paths_read(nodes: list[Node]) -> list[tuple[str, str]]:
    """The attributes that hold paths in a mount and that a sample's code names, with its root."""
    found = []
    for node in nodes if mounts else ():
        if hasattr(type(node.value), "__getitem__") or hasattr(type(node.value), "__iter__"):
            for name, value in graph.attributes(node.value).items():
                root = _root_in(value, _DEPTH)
                if root and name in methods.named(type(node.value), ["__getitem__", "__iter__"]):
                    found.append((f"{node.path}.{name}", root))
    return found


def _root_in(value: object, depth: int) -> str | None:
    if type(value) is str or type(value).__module__.startswith("pathlib"):
        place = locate(str(value))
        return place and place.mount.root
    if depth and type(value) in (list, tuple, dict):
        items = iter(value.values() if isinstance(value, dict) else value)  # type: ignore[call-overload]
        roots = (_root_in(item, depth - 1) for _, item in zip(range(8), items, strict=False))
        return next(filter(None, roots), None)
    return None


def doubts(evidence: Evidence) -> Iterator[str]:
    """`cv2.VideoCapture` neither raises nor prints: it gives no frames."""
    outcomes = [outcome for _, outcome in evidence.trials.outcomes()]
    is_quiet = not any(Mark.READ_OBJECTS in o.events or _unseen(evidence, o) for o in outcomes)
    if evidence.inventory.mounted and evidence.trials.readings() and is_quiet:
        yield (
            f"{evidence.inventory.mounted[0][0]} leads into a mount, but no sample opened a file "
            "there. If they should, their library does not see the folder, and their data is "
            "missing. Give it a local copy, with an object store's `store.path(key)`."
        )
