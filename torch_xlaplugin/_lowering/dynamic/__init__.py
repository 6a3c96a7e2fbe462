"""Dynamic sizes: one program, on padded arrays, for graphs that differ only in their sizes."""
