"""Every use of another library's private names.

When one moves, a test fails in `tests/system`, or for the trainers in `tests/integrations`.
"""
