"""`check`: find out why a dataset fails with workers.

`inspection` looks at the object and `reading` loads samples, both inside a `sandbox`. The `rules`
turn what they saw into findings.
"""

from lazyres.diagnose.checkup import check
from lazyres.diagnose.report import Finding, Report

__all__ = ["Finding", "Report", "check"]
