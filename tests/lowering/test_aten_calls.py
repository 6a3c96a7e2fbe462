"""A C++ kernel with no lowering runs inside the program."""

import subprocess
from pathlib import Path

import pytest
import torch
from support import XLA, assert_like_eager, every_mode, samples

from torch_xlaplugin.debug import metrics

_SOURCE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

using at::Tensor;

std::vector<Tensor> mix(Tensor& count, at::TensorList xs, const std::optional<Tensor>& bias,
                        c10::ArrayRef<double> gains, std::string name, c10::ScalarType dtype) {
  TORCH_CHECK(*xs[0].const_data_ptr<float>() >= 0, name, " dislikes negative numbers");
  count.add_(1);
  return {xs[0].mul(gains[0]).to(dtype), xs[1].mul(gains[1]).add(bias.value_or(count))};
}

TORCH_LIBRARY(native_test, m) {
  m.def("mix(Tensor(a!) count, Tensor[] xs, Tensor? bias, float[] gains, str name, "
        "ScalarType dtype) -> Tensor[]");
  m.impl("mix", c10::DispatchKey::CPU, mix);
}
"""


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    library, root = tmp_path_factory.mktemp("native") / "mix.so", Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    command = ["c++", *flags, "-xc++", "-", "-ltorch_cpu", "-lc10", "-o", library]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    torch.ops.load_library(library)

    @torch.library.register_fake("native_test::mix")
    def _(count, xs, bias, gains, name, dtype):
        return [torch.empty_like(xs[0], dtype=dtype), torch.empty_like(xs[1])]

    return torch.ops.native_test.mix


def test_it_costs_no_cut_and_its_error_loses_nothing(mix):
    def program(count, x):
        first = mix(count, [x.abs(), x.t() + 1], None, [2.0, 3.0], "é", torch.int32)
        return first, mix(count, [x.exp(), x], torch.tensor(4.0), [1.0, 0.5], "", torch.half), count

    assert_like_eager(program, torch.zeros(()), torch.randn(2, 3) * 2)
    assert samples("ExecuteTime") == 1

    count, state = torch.zeros(()).to(XLA), torch.ones(2).to(XLA)
    state += mix(count, [-state, state], None, [1.0, 1.0], "Ünï", torch.float)[1]
    with pytest.raises(
        RuntimeError, match=r"native_test::mix failed .*test_aten_calls.* Ünï dislikes"
    ):
        state.cpu()
    assert (state.tolist(), count.item()) == ([1, 1], 0)


@every_mode
def test_an_operator_of_aten():
    def program(x, weight, affine):
        packed = torch._convert_weight_to_int4pack_for_cpu(weight, 1)
        return torch._weight_int4pack_mm_for_cpu(x, packed, 32, affine)

    weight = torch.randint(16, (64, 64), dtype=torch.int32)
    assert_like_eager(program, torch.randn(3, 64), weight, torch.rand(2, 64, 2))
    assert metrics.executed_fallback_ops() == []
