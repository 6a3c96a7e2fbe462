"""Rewrites of a graph before it is emitted. `pipeline.py` lists them in order."""
