"""Telling which values are handles. No backend is imported, and no `__getattr__` is run."""

import functools

from lazyres.retrofit.recipes import archives, clients, files, filesystems, hdf5, lmdb, memmaps
from lazyres.retrofit.recipes.base import HandleInfo, Recipe

# By "package.Class": the modules in between move from one release of a library to the next.
_RECIPES: dict[str, Recipe] = {
    **archives.RECIPES,
    **clients.RECIPES,
    **files.RECIPES,
    **filesystems.RECIPES,
    **hdf5.RECIPES,
    **lmdb.RECIPES,
    **memmaps.RECIPES,
}


def recognise(value: object) -> HandleInfo | None:
    """What `value` is, if it is an open handle. Closed ones and standard streams are not."""
    recipe = recipe_for(type(value))
    return None if recipe is None else recipe(value)


@functools.lru_cache(maxsize=1024)
def _by_names(names: tuple[tuple[object, str], ...]) -> Recipe | None:
    keys = (f"{str(module).partition('.')[0]}.{name}" for module, name in names)
    return next((_RECIPES[key] for key in keys if key in _RECIPES), None)


def recipe_for(kind: type) -> Recipe | None:
    """The function that describes instances of `kind`, if they can be handles at all."""
    return _by_names(tuple((base.__module__, base.__name__) for base in kind.__mro__))
