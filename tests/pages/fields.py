import contextlib
import socket
import socketserver
import sqlite3
import threading
from pathlib import Path

for name, count in [("captions.db", 4), ("other.db", 1)]:
    with contextlib.closing(sqlite3.connect(name)) as db, db:
        db.execute("create table captions (id, text)")
        db.executemany("insert into captions values (?, 'text')", [(i,) for i in range(count)])
Path("shard-1.bin").write_bytes(bytes(range(100)))

__all__ = ["ADDRESS", "restart_the_server"]
clients = []


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        clients.append(self.request)
        for line in self.rfile:
            self.wfile.write(line)


def restart_the_server():
    for client in clients:
        client.shutdown(socket.SHUT_RDWR)


echo = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo)
echo.daemon_threads, echo.handle_error, ADDRESS = True, lambda *_: None, echo.server_address
threading.Thread(target=echo.serve_forever, daemon=True).start()
