"""`declare` and `adopt`: workers for datasets whose code stays as it is.

The `planner` finds an object's handles, and a recipe says how to reopen each. A placeholder, which
is that recipe and one lazy field, is then stored instead of the handle, and pickles like any other
attribute. Descriptors on the class, and subclasses of list and dict, give the class's own code the
real handles.
"""
