"""The first half of a check: apply the rules that need no workers."""

import sys
from collections.abc import Iterable
from typing import Any

from lazyres._check import graph, plan
from lazyres._check import plan as generators
from lazyres._check.events import SAMPLING, EventLog, Step
from lazyres._check.evidence import Evidence, Inventory, Rule
from lazyres._check.graph import handle_of
from lazyres._check.rules import duplicates as duplicate_samples
from lazyres._check.rules import failures as unseen_mount
from lazyres._check.rules import memory as large_object
from lazyres._check.rules import mismatch as stale_epoch
from lazyres._check.rules import sharing as shared_handle
from lazyres._check.rules import unpicklable
from lazyres._objects.walk import Node

_RULES: dict[Rule, Step] = {
    shared_handle.find_shared_handle: Step("looking for open handles"),
    unpicklable.find_unpicklable: Step("pickling the dataset, as spawn and forkserver do"),
    large_object.find_large_object: Step("measuring the dataset"),
}


def run_static_checks(evidence: Evidence, log: EventLog) -> None:
    log.add(Step("looking through the dataset"))
    roots = Node(evidence.dataset), Node(evidence.plan.collate_fn, "loader.collate_fn")
    # No worker gets what a field holds in the caller.
    walks = (graph.walk(root, graph.MOST_OBJECTS, handle_of, built=False) for root in roots)
    nodes = [node for walk in walks for node in walk]
    evidence.nodes, tester = nodes, evidence.tester
    for rule, step in _RULES.items():
        log.add(step)
        for finding in rule(evidence):  # one by one: the search for the next may hang or crash
            log.add(finding)
    held = [node for node in nodes if generators.is_own_generator(node.value)]
    of_torch = [node for node in held if type(node.value) is sys.modules["torch"].Generator]
    fields = [pair for node in nodes for pair in graph.field_values(node)]
    sent = evidence.dataset, evidence.plan.collate_fn, evidence.plan.worker_init_fn
    inventory = Inventory(
        generators=[node.path for node in held],
        torch_generators=[node.path for node in of_torch if node.anchor().edge == "attribute"],
        from_main=tester.from_main,
        tensor_bytes=_tensor_bytes(tester.bulk.values()),
        most_tensors=large_object.most_tensors(evidence),
        can_be_sent=not tester.failed or tester.can_send_by_value(sent),
        assigned=[field.path for field, value in fields if value.user_assigned],
        epoch_setters=stale_epoch.setters(nodes),
        knows_workers=any(map(duplicate_samples.knows_workers, nodes)),
        mounted=unseen_mount.paths_read(nodes),
        has_handles=any(handle.shared for node in nodes if (handle := handle_of(node.value))),
    )
    if evidence.loader is not None and evidence.methods:
        log.add(SAMPLING)
        dataset, samplers = (
            evidence.dataset,
            (evidence.loader.sampler, evidence.loader.batch_sampler),
        )
        if evidence.forks:
            inventory.drawn = plan.draw(dataset, *samplers)
        else:
            inventory.can_copy_sampler = tester.can_send_by_value(samplers, {id(dataset): dataset})
    log.add(inventory)


def _tensor_bytes(values: Iterable[Any]) -> int:
    torch = sys.modules["torch"]
    storages = [
        value.untyped_storage()
        for value in values
        if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided
    ]
    return sum({s.data_ptr(): s.nbytes() for s in storages if not s.is_shared()}.values())
