"""Other libraries' private names, one file a library. `tests/system` fails when one moves."""
