"""`pickle_dict`: a big pickled dict, converted once into a file that every worker maps."""
