"""More scripts like those of `planted`, written with no sight of the profiler's model.

Once that has been changed in response to them, they belong there, and new ones here.
"""
