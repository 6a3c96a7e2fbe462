"""From a graph to an executable, and the caches of executables."""
