"""More scripts like those of `planted`. The profiler's model was never changed in response to them.

Once it has been, they belong there, and new ones here.
"""
