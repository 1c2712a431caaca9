"""Built-in fields, one backend a module. A backend imports its library at first use."""
