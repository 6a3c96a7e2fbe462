"""Whether work is interpreted or compiled, and when it moves from one to the other."""
