"""The iterator with worker processes. It is torch's own, but for how batches travel."""

from lazyres._loader.iterators import RecordingIterator
from lazyres._os.private.torch import StockProcessIterator


class ProcessIterator(RecordingIterator, StockProcessIterator):
    pass
