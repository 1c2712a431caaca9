"""`check`: find out why a dataset fails with workers.

It observes first and judges after. The dataset's code may hang or crash, so it runs in child
processes, which write `events` to a log. `checkup` has the dataset inspected, and then `trial`
starts children that each run a job from `probe`, which reads `samples`. Their logs become the
`evidence`, and each of the `rules` turns that into findings of one kind.
"""
