"""The estimate that every choice between compiling and doing without rests on."""


def cost_ns(operators: int) -> float:
    """The time to trace and compile a graph, as measured on two cores."""
    return 1e9 + 1e7 * operators
