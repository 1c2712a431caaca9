"""HDF5 files and arrays, local or remote.

`array` picks a reader for each index: `direct`, which reads at the offsets that `layout` found, or
h5py, which gets its bytes from `file_object`. `calls` lets h5py's remote reads overlap, and
`objects` does so for all that is reached from an `h5_file`.
"""
