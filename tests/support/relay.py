"""A relay on loopback between a test's own client and server, as a tunnel or a proxy would be."""

import contextlib
import socket
import threading

from tests.support.remote import unauthenticated


class Relay:
    """Passes bytes on. A test may replace `on_request` or `on_reply`, which see each piece.

    They return what to pass on, or None to hang up on the client. The server is not told of that,
    just as when a line goes dead.
    """

    def __init__(self, server_address):
        self.server_address = server_address
        self.on_request = self.on_reply = lambda data: data
        self.passed = bytearray()
        self.server_sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def once(self, hook, change):
        """Apply `change` to the next piece that `hook` sees, and pass on those after it."""

        def first(data):
            setattr(self, hook, lambda data: data)
            return change(data)

        setattr(self, hook, first)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in self._sockets:
            hang_up(sock)
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = unauthenticated(self.server_address)
                self._sockets += [client, server]
                self.server_sockets.append(server)
                for way in [(client, server, "on_request"), (server, client, "on_reply")]:
                    threading.Thread(target=self._pump, args=(*way, client), daemon=True).start()

    def _pump(self, source, target, hook, client):
        with contextlib.suppress(OSError):
            while True:
                received = source.recv(65536)
                if not received:
                    break
                self.passed += received
                data = getattr(self, hook)(received)
                if data is None:
                    break
                target.sendall(data)
        hang_up(client)


def hang_up(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
