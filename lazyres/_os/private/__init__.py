"""Every use of another library's private names. A test in `tests/system` fails when one moves."""
