"""`worker-hang`: a process that was still busy when the time was up, and its stack."""

from __future__ import annotations

from collections.abc import Iterator

from lazyres.diagnose.fixes import comment
from lazyres.diagnose.reading.outcome import STARTING, Outcome, Trials
from lazyres.diagnose.report import Finding, listed
from lazyres.diagnose.rules.worker_error import BUILD_IN_WORKER
from lazyres.diagnose.sandbox import stacks


def find(trials: Trials, timeout: float) -> Iterator[Finding]:
    stuck = [outcome for outcome in trials.outcomes() if outcome.is_stuck]
    # A worker that a short timeout caught on its way adds nothing to one that is stuck in earnest.
    stuck = [outcome for outcome in stuck if stacks.users(outcome.stack)] or stuck
    if not stuck:
        return
    first = next((outcome for outcome in stuck if outcome.stack), stuck[0])
    methods = listed(dict.fromkeys(outcome.method for outcome in stuck))
    message = f"Under {methods}, a worker was still {first.step} after {timeout:g} s{_where(first)}"
    if first.step == STARTING:
        fix = _be_patient("Workers import the main script, which may be slow.", timeout)
    # The reference is a forked child too, so it shares any hang that fork causes.
    elif trials.reference and trials.reference.is_stuck and {o.method for o in stuck} != {"fork"}:
        message += "\nThe same happens without workers."
        fix = _be_patient("Give the call on that line a timeout.", timeout)
    else:
        advice = (
            "If the line is only slow, raise `timeout`. Else: a worker has none of the main "
            "process's threads, and a lock that one of them held stays locked. Build pools, locks "
            "and clients in each worker. In the class body:"
        )
        fix = f"{comment(advice)}\n{BUILD_IN_WORKER}"
    yield Finding("worker-hang", "dataset", message, fix)


def of_inspection(outcome: Outcome, timeout: float) -> Finding:
    message = f"The check was still {outcome.step} after {timeout:g} s{_where(outcome)}"
    fix = _be_patient("Pickling must not wait for a lock, a thread or the network.", timeout)
    return Finding("worker-hang", "dataset", message, fix)


def _where(outcome: Outcome) -> str:
    return f":\n{stacks.show(outcome.stack)}" if outcome.stack else "."


def _be_patient(advice: str, timeout: float) -> str:
    more = max(60, timeout * 5)
    return f"{comment(f'{advice} If it is only slow:')}\nlazyres.check(dataset, timeout={more:g})"
