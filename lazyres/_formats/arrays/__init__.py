"""Arrays, read straight from their offsets in a file of any format. Start at `fields`.

A format says where the array lies, in a `direct.Layout`. `direct.DirectReader` then answers every
index that `selection.select` understands. `base` has the rest that `array` and `h5_array` share.

For `array`, `headers` finds the array in its file, and `indexing` adds NumPy's other indexes.
"""
