"""Child processes in which a dataset may hang, crash or change without harm to the caller."""
