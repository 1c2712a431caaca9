"""`mount`: a bucket that Python's own file functions take for a folder."""
