"""`lazyres.DataLoader(seed=...)`: epochs that repeat, and that go on from a saved position.

Everything random is a function of the seed, the epoch and the index. So a position is a few
numbers, and workers have no state to save.
"""
