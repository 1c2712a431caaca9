"""Tests import netCDF4 from here. If it came first, its filters would replace hdf5plugin's."""

import hdf5plugin  # noqa: F401
import netCDF4

__all__ = ["netCDF4"]
