"""From an ATen call to a node: planning, shape inference, decompositions and the registry."""
