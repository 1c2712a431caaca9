"""The rules of `check`. Each `find_` function is a `Rule`: it turns the evidence into findings."""
