"""The intermediate representation: graphs, their nodes and calls, layouts, and printing."""
