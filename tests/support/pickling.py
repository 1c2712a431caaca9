from multiprocessing.reduction import ForkingPickler

from lazyres._os.private.multiprocessing import as_if_spawning


def pickled_for_a_worker(value):
    """Return the bytes that a spawned worker would get, without starting one."""
    with as_if_spawning():
        return bytes(ForkingPickler.dumps(value))
