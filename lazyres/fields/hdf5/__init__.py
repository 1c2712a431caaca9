"""HDF5 files and arrays, local or remote.

`array` picks a reader for each index: `direct`, which reads at the offsets that `layout` found, or
h5py, which gets its bytes from `stream`.
"""

from lazyres.fields.hdf5.array import H5Array
from lazyres.fields.hdf5.fields import h5_array, h5_file

__all__ = ["H5Array", "h5_array", "h5_file"]
