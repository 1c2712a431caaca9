"""Rows of an array, read straight from their offsets in a file of any format.

A format says where the array lies, in a `direct.Layout`. `direct.DirectReader` then answers every
index that `selection.select` understands.
"""
