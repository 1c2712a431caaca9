"""`declare` and `adopt`: workers for datasets whose code stays as it is."""
