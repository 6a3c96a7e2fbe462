"""Every exception to "the device gives what the CPU gives", with its reason."""

import torch

_UNINITIALISED = "The result is uninitialised memory."
_SPARSE = "It takes or gives sparse tensors, which tests/torch/test_sparse.py checks."

# These run, and their shapes and dtypes are compared. So are those of any sample that draws random
# numbers, which the harness notices by itself.
SHAPES_ONLY = dict.fromkeys(
    ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"],
    _UNINITIALISED,
)

# In half precision the CPU's kernel gives NaN, or whatever was in memory. So it runs in float64.
WIDENED_ON_THE_CPU = {"matrix_exp"}

NOT_LENGTHENED = {
    **dict.fromkeys(
        ["linalg.cholesky_ex", "linalg.inv_ex", "pinverse"], "A longer matrix is nearly singular."
    ),
    "nn.functional.embedding_bag": "The last offset would no longer be the number of indices.",
    "logcumsumexp": "Longer complex sums may differ from eager's by 2 pi i.",
}

NOT_RUN = dict.fromkeys(["sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"], _SPARSE)

# Positions of the arguments that eager wants on the CPU whatever the device.
ON_HOST = {"tensor_split": (1,)}

# The operators that may run on the CPU, by reason. Any other fallback fails the suite.
_FALLBACKS = {
    "XLA has no eigensolver for general matrices on every platform.": "linalg_eig _linalg_eigvals "
    "linalg_eigvals",
    "Only for integers, which accelerators' convolutions do not take.": "convolution",
    "Only to or from complex32, which XLA lacks.": "copy_ complex",
    "Only with `out=`.": "narrow_copy _native_batch_norm_legit",
    "Only where it has to resize its first argument.": "addbmm_",
}
FALLBACKS = {f"aten::{name}": why for why, names in _FALLBACKS.items() for name in names.split()}

# (operator, mode): reason. Strict: an entry that passes fails the suite.
KNOWN_FAILURES = {
    ("narrow_copy", "errors"): "A bad dim raises IndexError, from torch's device-independent "
    "kernel. The CPU's own kernel raises RuntimeError.",
}


def _svd(sample, u, s, vh):
    k = s.shape[-1]
    return s, (u[..., :k] * s[..., None, :]) @ vh[..., :k, :], u.mH @ u, vh @ vh.mH


def _eigh(sample, values, vectors):
    return values, (vectors * values[..., None, :]) @ vectors.mH, vectors.mH @ vectors


def _spectrum(sample, values):
    return values.real.sort().values, values.imag.sort().values


def _eig(sample, values, vectors):
    residual = sample.args[0].to(vectors.dtype) @ vectors - vectors * values[..., None, :]
    return *_spectrum(sample, values), residual, torch.linalg.vector_norm(vectors, dim=-2)


def _selection(position, default):
    """Among equal elements, any index is right: it has to point at the value."""

    def invariants(sample, values, indices):
        args, kwargs = sample.args, sample.kwargs
        dim = args[position] if len(args) > position else kwargs.get("dim", default)
        x = args[0]
        picked = x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))
        return values, picked

    return invariants


def _median(sample, values, indices=None):
    return values if indices is None else _selection(1, -1)(sample, values, indices)


# Results that are unique only up to signs, phases or order are compared through these.
INVARIANTS = {
    "linalg.svd": _svd,
    "svd": lambda sample, u, s, v: _svd(sample, u, s, v.mH),
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": _spectrum,
    "topk": _selection(2, -1),
    "kthvalue": _selection(2, -1),
    "mode": _selection(1, -1),
    "median": _median,
    "nanmedian": _median,
}
