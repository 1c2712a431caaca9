"""One module for each code of a finding. Its `find` is a `Rule`."""
