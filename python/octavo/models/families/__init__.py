"""Octavo's model families, one module each.

A module ends with `ARCHITECTURES`, which maps the names in config.json's `architectures` to the
functions that build them. Write each name out in full: the registry searches the files for it.
"""
