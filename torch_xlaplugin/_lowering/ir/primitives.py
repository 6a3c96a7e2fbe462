"""Kinds of JAX primitives, by name."""

_ELEMENTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
cbrt ceil clamp clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc
exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p
logistic lt lt_to max min mul ne neg nextafter not or polygamma population_count pow real
reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign
sin sinh sqrt square stop_gradient sub tan tanh xor zeta philox4x32"""

ELEMENTWISE = _ELEMENTWISE.split()

REDUCTIONS = [f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")]
