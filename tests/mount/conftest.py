from tests.support.mount import data, server  # noqa: F401
from tests.support.storage import no_backoff  # noqa: F401
