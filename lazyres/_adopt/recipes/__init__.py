"""One module a handle type. Its `RECIPES` maps class names to functions that describe one."""
