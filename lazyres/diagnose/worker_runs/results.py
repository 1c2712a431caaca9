"""What became of each process of a round of trials, which run side by side."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any

from lazyres.diagnose.processes.events import Outcome
from lazyres.diagnose.worker_runs.plan import Reading

_GRACE_SECONDS = 5.0


@dataclasses.dataclass
class TrialResults:
    #: The process that read the same samples without workers.
    reference: Outcome | None = None
    #: How it was started. It shares any failure that this start method causes.
    reference_method: str = "fork"
    #: One that did so with the caller's own values in the fields that replaced attributes.
    as_caller: Outcome | None = None
    #: By its text, one that did so after a fix.
    fixed: dict[str, Outcome] = dataclasses.field(default_factory=dict)
    #: By start method. If the workers never started, the one outcome is their parent's.
    workers: dict[str, list[Outcome]] = dataclasses.field(default_factory=dict)
    skipped: list[str] = dataclasses.field(default_factory=list)

    @property
    def expected(self) -> Reading | None:
        return self.reference.last(Reading) if self.reference else None

    def outcomes(self) -> list[tuple[str, Outcome]]:
        return [(method, outcome) for method, each in self.workers.items() for outcome in each]

    def readings(self) -> dict[str, list[Reading]]:
        """By start method, where every worker got to the end."""
        return {
            method: [reading for outcome in outcomes for reading in outcome.all(Reading)]
            for method, outcomes in self.workers.items()
            if outcomes and all(outcome.last(Reading) for outcome in outcomes)
        }


def wait_for(
    workers: Iterable[Any], others: Iterable[Any], deadline: float, grace: float = 0
) -> None:
    """A dataset may work in workers alone, so the others get only so much longer than those."""
    started = time.monotonic()
    for child in workers:
        child.wait(deadline)
    now = time.monotonic()
    for child in others:
        child.wait(min(deadline, now + max(_GRACE_SECONDS, grace, now - started)))
