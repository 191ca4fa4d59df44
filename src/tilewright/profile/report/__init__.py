"""A profile as text, as files for other tools, and beside other profiles."""
