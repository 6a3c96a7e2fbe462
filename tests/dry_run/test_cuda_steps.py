"""Whole steps compile for old and new GPUs, and into lean programs."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import XLA
from torch import nn

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._runtime.platforms import CUDA
from torch_xlaplugin.amp import GradScaler, autocast, syncfree

both_gpus = pytest.mark.parametrize("gpu", ["h100", "t4"])


def amp_step(model, optimizer, loss_of):
    scaler = GradScaler()
    with autocast(XLA, dtype=torch.float16):
        loss = loss_of(model)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss, scaler


def attention_calls(report):
    """How many go forward, and how many backward."""
    calls = {name: n for name, n in report["library_calls"].items() if "fmha" in name}
    backward = sum(n for name, n in calls.items() if name.endswith("Backward"))
    return sum(calls.values()) - backward, backward


@both_gpus
def test_the_demos_step_compiles(compile_for, gpu):
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples/mnist_amp.py"))
    model = demo["network"]().to(XLA)
    optimizer = syncfree.SGD(model.parameters(), lr=0.05, momentum=0.9)
    batch = torch.randn(32, 1, 28, 28).to(XLA), torch.randint(10, (32,)).to(XLA)
    report = compile_for(gpu, lambda: demo["train_step"](model, optimizer, GradScaler(), *batch))
    assert report["fits"] and report["kernels"] > 0
    assert any(name.startswith("__cudnn$conv") for name in report["library_calls"])


@both_gpus
@pytest.mark.sampled(1)
def test_stock_bert_keeps_no_scores_where_cudnn_can_fuse_them(compile_for, gpu):
    config = transformers.BertConfig(num_hidden_layers=2)
    assert config.attention_probs_dropout_prob == config.hidden_dropout_prob == 0.1
    model = transformers.BertForSequenceClassification(config).to(XLA).train()
    optimizer = syncfree.AdamW(model.parameters())
    ids, labels = torch.randint(1000, (32, 512)).to(XLA), torch.randint(2, (32,)).to(XLA)
    step = functools.partial(amp_step, model, optimizer, lambda m: m(ids, labels=labels).loss)
    report = compile_for(gpu, step)
    if gpu == "h100":
        assert attention_calls(report) == (4, 4)
        assert report["temporary_bytes"] <= 1400e6
    else:
        assert attention_calls(report) == (0, 0)
        # Products of float32 would miss the tensor cores.
        products = re.findall(r"custom-call\((%\S+), .*cublas", report["hlo"])
        assert products
        assert all(re.search(f"{re.escape(name)} = f16", report["hlo"]) for name in products)


@both_gpus
@pytest.mark.sampled(1)
def test_a_causal_decoder_compiles(compile_for, gpu):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).to(XLA).train()
    optimizer, ids = syncfree.AdamW(model.parameters()), torch.randint(256, (2, 63)).to(XLA)
    step = functools.partial(amp_step, model, optimizer, lambda m: m(ids, labels=ids).loss)
    report = compile_for(gpu, step)
    assert attention_calls(report) == ((1, 1) if gpu == "h100" else (0, 0))
    assert gpu == "t4" or re.search(r'"mask_type": ?"CAUSAL"', report["hlo"])


@pytest.mark.parametrize(
    ("gpu", "length", "features", "dropout", "calls"),
    [
        ("a100", 77, 20, 0.0, 1),
        ("l4", 77, 64, 0.1, 2),
        ("h100", 64, 256, 0.0, 1),
        ("a100", 64, 256, 0.0, 0),
    ],
)
def test_masked_attention_is_fused_wherever_the_gpu_has_a_kernel(
    compile_for, gpu, length, features, dropout, calls
):
    x = torch.randn(2, 2, length, features).bfloat16().to(XLA).requires_grad_()
    mask = (torch.rand(2, 1, 1, length) < 0.9).to(XLA)

    def step():
        y = F.scaled_dot_product_attention(x, x, x, mask, dropout)
        return y, torch.autograd.grad(y, x, y)

    assert attention_calls(compile_for(gpu, step)) == (calls, calls)


def test_a_learnt_mask_keeps_cudnns_forward_pass(compile_for):
    x = torch.randn(2, 2, 72, 64).bfloat16().to(XLA).requires_grad_()
    mask = torch.randn(1, 2, 72, 72).bfloat16().to(XLA).requires_grad_()

    def step():
        y = F.scaled_dot_product_attention(x, x, x, mask)
        return y, torch.autograd.grad(y, (x, mask), y)

    assert attention_calls(compile_for("a100", step)) == (1, 0)


@pytest.mark.parametrize(
    "make",
    [
        syncfree.AdamW,
        functools.partial(syncfree.SGD, momentum=0.9, dampening=0.1),
        functools.partial(torch.optim.AdamW, fused=True),
    ],
    ids=["AdamW", "SGD", "torch"],
)
@pytest.mark.sampled(1)
def test_kernels_that_give_scalars_do_not_grow_with_the_parameters(compile_for, make):
    def scalar_kernels(depth):
        model = nn.ParameterList(torch.randn(16, 16) for _ in range(depth)).to(XLA)
        for parameter in model:
            parameter.grad = torch.randn(16, 16).to(XLA)
        optimizer, scaler = make(model.parameters()), GradScaler()

        def step():
            scaler.scale(torch.ones(()).to(XLA))
            scaler.step(optimizer)
            scaler.update()

        report = compile_for("h100", step)
        entry = report["hlo"].partition("\nENTRY")[2]
        return report["scalar_kernels"], len(re.findall(r"= \w+\[\] fusion\(", entry))

    few, many = scalar_kernels(12), scalar_kernels(48)
    # XLA may merge the one check of all the gradients into a larger kernel, or not.
    assert many[0] <= few[0] and many[1] <= few[1] + 1


def test_cublas_writes_half_precision_and_adds_the_bias(compile_for):
    layer = nn.Linear(256, 512).half().to(XLA)
    x = torch.randn(128, 256).half().to(XLA).requires_grad_()

    def step():
        y = layer(x)
        return y, torch.autograd.grad(y, [x, layer.weight], y)

    report = compile_for("t4", step)
    calls = [line for line in report["hlo"].splitlines() if "__cublas" in line]
    assert len(calls) == 3 and all(" = (f16[" in line for line in calls)
    assert '"epilogue":"BIAS"' in calls[0]


@pytest.mark.filterwarnings("ignore:XLA failed to compile")
@pytest.mark.sweep
def test_a_product_for_which_triton_has_no_tiles_still_gets_a_plan(compile_for):
    config = transformers.GPT2Config(n_layer=1, vocab_size=1000)
    model, ids = transformers.GPT2LMHeadModel(config).to(XLA), torch.randint(99, (4, 251)).to(XLA)

    def step():
        with autocast(XLA, dtype=torch.float16):
            model(ids, labels=ids).loss.backward()

    report = compile_for("h100", step)
    assert attention_calls(report) == (2, 2)
    assert report["retry"] in (None, "--xla_gpu_enable_triton_gemm=false")  # By XLA's version.


def test_the_compiler_takes_the_options_of_autotuning_and_of_the_last_retry(ptx_of, tmp_path):
    x = torch.ones(64, 64).to(XLA)
    options = {**CUDA.autotuning_options(lambda: tmp_path, False), **CUDA.plainest_options}
    report, _ = ptx_of(lambda: x @ x, **options)
    assert report["retry"] is None and "cublas" in report["hlo"]


def test_dropout_is_a_few_instructions_and_none_in_float64(ptx_of):
    x = torch.randn(4096, 1024).to(XLA)
    report, kernels = ptx_of(lambda: F.dropout(x, 0.1))
    assert report["kernels"] == 1 and "f64" not in report["hlo"]
    ptx = "".join(kernels)
    assert re.search(r"st\.global\.v4", ptx)
    assert len(re.findall(r"^\t[a-z@].*;", ptx, re.MULTILINE)) / 4 < 30


def test_cudnns_flag_makes_the_programs_with_a_convolution_deterministic():
    def options(step):
        _held = step(torch.ones(1, 1, 3, 3).to(XLA))
        return CUDA.compile_options(1, RecordedGraph(_C.pending()).deterministic)

    assert "xla_gpu_deterministic_ops" not in options(lambda x: torch.conv2d(x, x))
    with torch.backends.cudnn.flags(True, deterministic=True):
        assert options(lambda x: torch.conv2d(x, x))["xla_gpu_deterministic_ops"]
        assert "xla_gpu_deterministic_ops" not in options(lambda x: x @ x)


def test_deterministic_algorithms_reach_the_compiler(ptx_of):
    rows, values = torch.randint(50, (4096,)).to(XLA), torch.randn(4096, 64).to(XLA)

    def compiled(mode):
        def step():
            # What counts is the mode at the call, and not that at the cut.
            torch.use_deterministic_algorithms(mode)
            try:
                return torch.zeros(50, 64, device=XLA).index_add(0, rows, values)
            finally:
                torch.use_deterministic_algorithms(False)

        report, kernels = ptx_of(step)
        return report["hlo"], "".join(kernels)

    atomic = re.compile(r"\b(atom|red)\.")
    assert atomic.search(compiled(False)[1])
    hlo, ptx = compiled(True)
    assert ptx and " while(" not in hlo
    assert not atomic.search(ptx) or "unique_indices=true" in hlo


def test_parallel_compiles_give_the_kernels_of_serial_ones(ptx_of):
    x = torch.randn(64, 64).to(XLA)

    def step():
        return x.exp().sum(0), x[1:].tanh().amax(1), x[:7].cumsum(0)

    serial = ptx_of(step, xla_gpu_force_compilation_parallelism=1)[1]
    assert len(serial) > 2 and ptx_of(step)[1] == serial
