"""Rows of an array, read straight from their offsets in a file of any format."""
