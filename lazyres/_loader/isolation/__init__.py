"""What a sample sets before a wait is still its own after it.

The samples in flight share one dataset object. So at the end of each turn lazyres notes what the
sample has changed, and at the start of its next turn it puts that back.

    search.py  finds the attributes, small dicts and open files of a dataset and its transforms
    slots.py   notices a change to one of them, and writes a value back
    turns.py   decides which values a sample sees

`_objects/usage.py` tells a counter or a cache from a value that each sample sets anew.
"""
