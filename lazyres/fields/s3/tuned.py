"""The tuned path: the first attempt of an ordinary GET, without boto3's cost for each call."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import ClientError

from lazyres.fields.s3.connections import Answer, UnusualAnswer
from lazyres.fields.s3.route import Route
from lazyres.fields.s3.sender import Rehearsed, watching

# A server that accepts boto3's requests and not these would get every request twice.
_MISUNDERSTANDINGS = 3


class TunedPath:
    """Sends GETs for one bucket along the route that boto3 last took."""

    def __init__(self, client: Any, parameters: dict[str, str]) -> None:
        self._client, self._parameters = client, parameters
        self._lock = threading.Lock()
        self._route: Route | None = None
        self._rehearsed = False
        self._misunderstandings = 0

    def find_route(self) -> Route | None:
        """The route in use. The first is that of a request that boto3 prepares and never sends."""
        if not self._rehearsed:
            with self._lock:
                if not self._rehearsed:
                    # A ClientError is a mock's answer. Then there is no route: boto3 does it all.
                    with self.following("key", True), contextlib.suppress(Rehearsed, ClientError):
                        self._client.get_object(Key="key", **self._parameters)
                    self._rehearsed = True
        return self._route if self._misunderstandings < _MISUNDERSTANDINGS else None

    def get(
        self, route: Route, key: str, span: str | None, etag: str | None
    ) -> tuple[Answer, bytes] | None:
        """One attempt. None means that boto3 must do it; an `OSError` is the network's."""
        if (connections := self._client.sender.connections(route.origin)) is None:
            return None
        credentials = None
        if route.region is not None:  # botocore refreshes them before they expire
            credentials = self._client._get_credentials().get_frozen_credentials()
        try:
            request = route.request(key, span, etag, credentials, _timestamp(int(time.time())))
            answer = connections.send(request)
        except (UnusualAnswer, ValueError):
            return None
        if answer.status < 300:
            self._misunderstandings = 0
        return answer, answer.read()

    def misunderstood(self, route: Route | None) -> None:
        """boto3 has succeeded where this path was refused. On the same route, that counts."""
        if route == self._route:
            self._misunderstandings += 1

    @contextlib.contextmanager
    def following(self, key: str, rehearsal: bool = False) -> Iterator[None]:
        """Take the route of the last request that boto3 sends in the block: after a redirect."""
        with watching(rehearsal) as requests:
            try:
                yield
            finally:
                if requests:
                    self._route = Route.of(requests[-1], key)


@functools.lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
