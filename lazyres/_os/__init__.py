"""What depends on the operating system, the interpreter and what is installed."""
