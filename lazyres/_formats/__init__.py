"""From bytes to values: the built-in fields, the file formats that they read, and `share`.

A field imports its library at its first use, and not when it is declared.
"""
