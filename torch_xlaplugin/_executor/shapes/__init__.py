"""Keeps a step whose shapes change to a few programs: buckets, and a split around what changes."""
