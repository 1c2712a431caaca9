"""`worker-hang`: a process that was still busy when the time was up, and its stack."""

from collections.abc import Iterator

from lazyres.diagnose import loaders
from lazyres.diagnose.advice import Advice, no_fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.processes import stacks
from lazyres.diagnose.processes.events import STARTING, Outcome
from lazyres.diagnose.report import Finding, finding, listed

_INHERITED = (
    "Unless that line is only slow, it waits for a thread or a lock of the main process. A forked "
    "worker has none of those threads, and a pool such as polars' or tokenizers' belongs to the "
    "whole process, so no field can rebuild it."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    trials, timeout = evidence.trials, evidence.timeout
    if evidence.inspection and evidence.inspection.is_stuck:
        message = f"The check was {_still(evidence.inspection, timeout)}"
        advice = "Pickling and the sampler must not wait for a lock, a thread or the network."
        yield finding("worker-hang", "dataset", message, _longer_timeout(advice, timeout))
    stuck = [(method, outcome) for method, outcome in trials.outcomes() if outcome.is_stuck]
    # After a short timeout some may still be starting. Those in the user's code say more.
    stuck = [(method, outcome) for method, outcome in stuck if stacks.users(outcome.stack)] or stuck
    if not stuck:
        return
    first = next((outcome for _, outcome in stuck if outcome.stack), stuck[0][1])
    methods = list(dict(stuck))
    message = f"Under {listed(methods)}, a worker was {_still(first, timeout)}"
    if first.step == STARTING:
        remedy = _longer_timeout("Workers import the main script, which may be slow.", timeout)
    elif trials.reference and trials.reference.is_stuck and methods != [trials.reference_method]:
        message += "\nThe same happens without workers."
        remedy = _longer_timeout("Give the call on that line a timeout.", timeout)
    elif methods == ["fork"]:
        message += f"\n{_INHERITED}"
        cure = loaders.with_spawn if evidence.can_spawn else loaders.without_processes
        remedy = cure(evidence.loader)
    else:
        advice = "A worker has none of the main process's threads. Build pools in fields."
        remedy = _longer_timeout(advice, timeout)
    yield finding("worker-hang", "dataset", message, remedy)


def _still(outcome: Outcome, timeout: float) -> str:
    where = f":\n{stacks.show(outcome.stack)}" if outcome.stack else "."
    return f"still {outcome.step.text} after {timeout:g} s{where}"


def _longer_timeout(advice: str, timeout: float) -> Advice:
    more = max(60, timeout * 5)
    return no_fix(f"{advice} If it is only slow:", f"lazyres.check(dataset, timeout={more:g})")
