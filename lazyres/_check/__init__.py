"""`check`: find out why a dataset fails with workers.

It observes first and judges after. `inspection` looks at the object and `worker_runs` loads
samples. `with_fork` runs both in child `processes`, and `without_fork` only the second. The `rules`
turn that evidence into findings.
"""
