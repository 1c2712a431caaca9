"""AWS credentials that follow a renewed file, and that a worker may take over from its parent.

botocore reads a credentials file once for each session. And each worker's session would repeat the
parent's exchange with STS or SSO in every epoch, or ask for an MFA code that nobody can type there.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from botocore.credentials import Credentials, create_credential_resolver
from botocore.exceptions import ClientError

from lazyres.storage.aws.options import sharing_key
from lazyres.system.private import botocore as private
from lazyres.system.private.multiprocessing import passed_to_children

# The parent's keys serve until this many seconds before they expire.
_MARGIN = 120
_REFUSED_KEYS = ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "TokenRefreshRequired")


class RenewableCredentials(Credentials):
    """A session is given this as its chain of providers, and gets it back as its credentials.

    It forwards to the parent's keys while they last, and else to what the real chain finds.
    """

    def __init__(self, session: Any, profile: str | None, region: str | None) -> None:
        self._profile, self._region = profile, region
        names = ("credentials_file", "config_file")
        self._files = [os.path.expanduser(session.get_config_variable(name)) for name in names]
        self._lock = threading.Lock()
        self._source: Any = None
        #: A source whose keys never expire, and those keys.
        self._lasting: tuple[Any, Any] | None = None
        #: None unless botocore asks for credentials, which it does not if it was given keys.
        self._settings: Any = None
        #: Counts the renewals, so that reads which were refused together renew only once.
        self.generation = 0

    def load_credentials(self) -> RenewableCredentials | None:
        """What a botocore session calls on its chain of providers."""
        self._settings = self._read_settings()
        pid, keys, expiry = passed_to_children().get(self._settings, (0, None, 0))
        self._parents = keys if pid != os.getpid() else None
        self._parents_end = expiry - _MARGIN
        if not self._uses_parents():
            self._source = self._resolve()
        return self if self._source or self._parents else None

    def get_frozen_credentials(self) -> Any:
        if self._lasting and self._lasting[0] is self._source:
            return self._lasting[1]
        if self._uses_parents():
            return self._parents
        generation = self.generation
        try:
            return self._own_keys()
        except ClientError:  # from STS, which has refused the keys that assume a role
            if not self.renew(generation, ""):
                raise
        return self._own_keys()

    def renew(self, generation: int, code: str) -> bool:
        """After a refusal with this error code: whether there are newer keys to try."""
        with self._lock:
            if generation == self.generation and self._settings:
                settings = self._read_settings()
                # S3 also refuses keys that are fine, as for an object that they may not read.
                is_due = settings != self._settings or (self._parents and code in _REFUSED_KEYS)
                if is_due and (source := self._resolve()):
                    self._settings, self._source, self._parents = settings, source, None
                    self.generation += 1
            return generation != self.generation

    def __getattr__(self, name: str) -> Any:
        if name in ("access_key", "secret_key", "token", "account_id"):
            return getattr(self.get_frozen_credentials(), name)
        if name == "method":
            return self._source.method if self._source else "parent-process"
        raise AttributeError(name)

    def _uses_parents(self) -> bool:
        return self._parents is not None and time.time() < self._parents_end

    def _own_keys(self) -> Any:
        if self._source is None:
            with self._lock:
                self._source = self._source or self._resolve()
            if self._source is None:  # there is nothing but the parent's, however old
                return self._parents
        source = self._source
        keys = source.get_frozen_credentials()
        if expiry := private.expiry(source):
            passed_to_children()[self._settings] = os.getpid(), keys, expiry.timestamp()
        else:
            self._lasting = source, keys
        return keys

    def _resolve(self) -> Any:
        session = private.new_session(self._profile)  # an old one has cached the files
        return create_credential_resolver(session, region_name=self._region).load_credentials()

    def _read_settings(self) -> Any:
        """All that decides which credentials the chain finds."""
        files = [os.stat(path) for path in self._files if os.path.isfile(path)]
        changes = [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]
        return sharing_key({"profile": self._profile, "files": changes})
