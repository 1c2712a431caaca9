"""A relay in front of a loopback server, whose connections all share one small bandwidth."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

PIECE = 8192


@contextlib.contextmanager
def thin_link(url: str, bytes_a_second: float) -> Iterator[str]:
    """Yields the URL to use in the place of `url`."""
    lock, free_at = threading.Lock(), 0.0

    def carry(source: socket.socket, target: socket.socket, is_limited: bool) -> None:
        nonlocal free_at
        with contextlib.suppress(OSError):
            while piece := source.recv(PIECE):
                if is_limited:
                    with lock:
                        due = free_at = max(free_at, time.monotonic()) + len(piece) / bytes_a_second
                    time.sleep(max(due - time.monotonic(), 0))
                target.sendall(piece)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    class Relay(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server:
                requests = self.request, server, False
                threading.Thread(target=carry, args=requests, daemon=True).start()
                carry(server, self.request, True)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 1024

    with Server(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{urlsplit(url).scheme}://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()
