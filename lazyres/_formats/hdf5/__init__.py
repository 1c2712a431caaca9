"""HDF5 files and arrays, local or remote. Start at `fields`, which imports h5py only when used.

An `h5_array` asks `layout` where its rows lie, and reads them without h5py. Where that cannot be
done, it falls back on `h5py_reader`.

A remote `h5_file` is made of the subclasses in `objects`. h5py gets its bytes from `file_object`,
and `calls` repeats each h5py call until those bytes are in memory, so that requests can overlap.

Both fields use `opening` for plain errors, and `guards` where HDF5 would give wrong values.
"""
