"""The table of vLLM's flags, engine arguments and variables, and what Octavo does with each.

An option that Octavo defines is honoured, and has no row, except for values that only vLLM takes.
"""
