"""`adopt` and `declare`: workers for datasets whose code stays as it is.

The `planner` finds an object's handles, and `recipes` say how to reopen each. One of the
`placeholders` is then stored instead of the handle, and pickles like any other attribute. Their
`holders`, a descriptor and some containers, give the class's own code the real handles. The object
moves to one of the adopted `classes`, which wraps its `methods` for pickling and closing.
"""
