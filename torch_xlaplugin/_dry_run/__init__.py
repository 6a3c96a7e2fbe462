"""Compiling a script's programs for a GPU that is not there."""
