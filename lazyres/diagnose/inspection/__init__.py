"""What a dataset holds, what its code names, and what happens when it is pickled."""
