"""`declare` and `adopt`: workers for datasets whose code stays as it is.

A sweep finds an object's handles and puts a link in the place of each: a recipe to reopen it, and
one lazy field. Links travel as any other attribute does. Descriptors on the class, and subclasses
of list and dict, hand the class's own code the real handles.
"""

from lazyres.retrofit.api import adopt, declare

__all__ = ["adopt", "declare"]
