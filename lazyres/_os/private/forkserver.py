"""A second forkserver beside multiprocessing's own, made of that one's private parts."""

import functools
import io
import os
import sys
from multiprocessing import context, reduction, spawn, util
from multiprocessing.process import BaseProcess
from typing import Any

from lazyres._os.private.multiprocessing import submodule


def users_preloads() -> list[str]:
    """Return the names of `set_forkserver_preload`, or its default."""
    return list(submodule("forkserver")._forkserver._preload_modules)


class ForkServer:
    """Starts at its first use, and ends with this process.

    It imports `modules` with the garbage collector off, and the last of them must turn that on.
    """

    def __init__(self, modules: list[str]) -> None:
        self._server = submodule("forkserver").ForkServer()
        self._server.set_forkserver_preload(_Preloads(modules))
        #: The server's process id, and the environment that it has inherited.
        self._pid: int | None = None
        self._environment: dict[str, str] = {}

    def start(self, process: BaseProcess) -> None:
        """Start a process of the forkserver context, but from this server."""
        vars(process)["_Popen"] = self._launch
        process.start()

    def release(self) -> None:
        """In a fork of this process, stop keeping the server alive."""
        if self._server._forkserver_alive_fd is not None:
            os.close(self._server._forkserver_alive_fd)
            self._server._forkserver_alive_fd = None

    def _launch(self, process: BaseProcess) -> Any:
        del vars(process)["_Popen"]  # or it would be pickled
        return _launch_class()(process, self)

    def changed_variables(self) -> dict[str, str | None]:
        """Have the server running, and return how the environment differs from its own."""
        environment = dict(os.environ)
        self._server.ensure_running()
        if self._pid != self._server._forkserver_pid:
            self._pid = self._server._forkserver_pid
            self._environment = environment
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        return {name: environment.get(name) for name in changed}

    def connect(self, descriptors: list[int]) -> tuple[int, int]:
        """Fork a child. Returns a pipe for its pid and exit code, and one for its pickles."""
        pipes: tuple[int, int] = self._server.connect_to_new_process(descriptors)
        return pipes


class _Preloads(list[str]):
    """The server's command holds the `repr` of this list, so that can run code before the imports.

    Older releases of Python would import from the default `sys.path`, and might find another torch.
    """

    def __repr__(self) -> str:
        path = [entry for entry in sys.path if isinstance(entry, str)]
        code = f"import gc, sys; gc.disable(); sys.path[:] = {path!r}"
        return f"(exec({code!r}) or {list(self)!r})"


class _ChildSetup:
    """Unpickles as None, after a call of `_set_up_child`."""

    def __init__(self, variables: dict[str, str | None]) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up_child, (self._variables,)


def _set_up_child(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # A server lives while any child has this pipe, which a daemonic child has no use for.
    server = submodule("forkserver")._forkserver
    os.close(server._forkserver_alive_fd)
    server._forkserver_alive_fd = None


@functools.cache
def _launch_class() -> Any:
    class Launch(submodule("popen_forkserver").Popen):  # type: ignore[misc]
        """multiprocessing's own class can only reach the program's one server."""

        def __init__(self, process: BaseProcess, server: ForkServer) -> None:
            self._server = server
            super().__init__(process)

        def _launch(self, process: BaseProcess) -> None:
            preparation = spawn.get_preparation_data(process.name)
            preparation["lazyres"] = _ChildSetup(self._server.changed_variables())
            pickles = io.BytesIO()
            context.set_spawning_popen(self)
            try:
                reduction.dump(preparation, pickles)
                reduction.dump(process, pickles)
            finally:
                context.set_spawning_popen(None)
            self.sentinel, to_child = self._server.connect(self._fds)
            # The child takes the end of its pipe for the death of its parent, so that stays open.
            close = submodule("util").close_fds
            self.finalizer = util.Finalize(self, close, (to_child, self.sentinel))
            with open(to_child, "wb", closefd=False) as pipe:
                pipe.write(pickles.getbuffer())
            self.pid = submodule("forkserver").read_signed(self.sentinel)

    return Launch
