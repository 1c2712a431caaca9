"""A fix is tried on the dataset before it is printed, and withheld if the samples then differ.

The line that reopens a handle does not know of a `row_factory` that was set on it afterwards, and
a shared list cannot be added to another.
"""

import dataclasses

from lazyres.diagnose.advice import Fix, has_blank, no_fix
from lazyres.diagnose.report import Finding
from lazyres.diagnose.rules.sample_mismatch import difference
from lazyres.diagnose.worker_runs.results import TrialResults

# The others reopen a file exactly, change only the loader, or are meant to change the samples.
_REPLACING = (Fix.FIELD, Fix.STAND_IN, Fix.GLOBAL, Fix.SHARE, Fix.KEEP_ITEMS)
_MOST = 8  # each takes a process


def worth_trying(findings: list[Finding]) -> list[str]:
    fixes = dict.fromkeys(finding.fix for finding in findings)
    return [fix for fix in fixes if Fix.of(fix) in _REPLACING and not has_blank(fix)][:_MOST]


def withheld(finding: Finding, trials: TrialResults) -> Finding:
    """The finding, with its fix in comments if that has done harm."""
    outcome = trials.fixed.get(finding.fix)
    if outcome and trials.expected and (harm := difference(trials.expected, outcome)):
        advice = f"The usual one was tried on a copy of this dataset, and then {harm}. Adapt it:"
        return dataclasses.replace(finding, fix=no_fix(advice, finding.fix))
    return finding
