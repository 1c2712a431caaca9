"""The first half of a check: apply the rules that need no workers. It runs in a child."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from lazyres.diagnose.inspection import graph
from lazyres.diagnose.inspection.graph import Node
from lazyres.diagnose.inspection.handles import handle_of
from lazyres.diagnose.inspection.pickling import Courier
from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.reading import generators
from lazyres.diagnose.report import Finding
from lazyres.diagnose.rules import large_object, repeated_randomness, shared_handle, unpicklable
from lazyres.diagnose.sandbox.journal import Journal

_OBJECTS = 200_000  # a second or two


def survey(
    dataset: Any, worker_init_fn: Any, script: Script, with_pickling: bool, journal: Journal
) -> None:
    findings: list[Finding] = []

    def record(found: Iterable[Finding]) -> None:
        for finding in found:  # one by one: the next step may hang or crash
            findings.append(finding)
            journal.add("findings", findings)

    journal.add("step", "looking through the dataset")
    nodes = list(graph.walk(dataset, _OBJECTS, handle_of))
    record(shared_handle.find(nodes))
    journal.add("suspects", list(repeated_randomness.suspect(nodes)))
    journal.add("torch_generators", _torch_generators(nodes))

    journal.add("step", "pickling the dataset, as spawn and forkserver do")
    courier, before = Courier(script), len(findings)
    record(unpicklable.find(Node(dataset), courier))
    pickled = courier.bulk if len(findings) == before else None
    record(unpicklable.find(Node(worker_init_fn, "worker_init_fn"), courier))
    journal.add("from_main", courier.from_main)
    journal.add("tensor_bytes", _tensor_bytes(courier.bulk.values()))

    journal.add("step", "measuring the dataset")
    record(large_object.find(dataset, pickled, with_pickling))
    journal.add("finished", True)


def _torch_generators(nodes: list[Node]) -> dict[str, str]:
    kind = sys.modules["torch"].Generator
    held = [n for n in nodes if type(n.value) is kind and generators.seeded_by_worker(n.value)]
    return {n.path: generators.fix(n) for n in held if n.anchor().place == "attribute"}


def _tensor_bytes(values: Iterable[Any]) -> int:
    torch = sys.modules["torch"]
    storages = [
        value.untyped_storage()
        for value in values
        if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided
    ]
    return sum({s.data_ptr(): s.nbytes() for s in storages if not s.is_shared()}.values())
