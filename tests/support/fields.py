import os

import lazyres


class Handle:
    def __init__(self):
        self.pid, self.closed = os.getpid(), 0

    def close(self):
        self.closed += 1

    def __reduce__(self):
        raise TypeError("a handle must never be pickled")


class Owner:
    handle = lazyres.LazyResource(lambda self: Handle())
    local = lazyres.LazyResource(lambda self: Handle(), per="thread")
