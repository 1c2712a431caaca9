"""One module for each code of a finding."""
