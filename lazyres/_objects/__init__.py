"""Looking into users' objects and code, and sending them to workers."""
