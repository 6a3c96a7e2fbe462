"""Programs that were exported with `dynamic_shapes`."""

import json
import zipfile

import pytest
import torch
import torch.nn.functional as F
from exporting import Wrapped
from support import assert_close
from torch import nn
from torch.export import Dim

import torch_xlaplugin_loader
from torch_xlaplugin import stablehlo

BATCH, LENGTH = Dim("batch"), Dim("length", min=3, max=64)


def converted(model, *examples, shapes):
    shapes = (tuple(shapes),) if isinstance(model, Wrapped) else shapes
    exported = torch.export.export(model, examples, dynamic_shapes=shapes)
    return stablehlo.exported_program_to_stablehlo(exported)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=50, hidden_size=16, intermediate_size=24, **sizes)
    model = LlamaForCausalLM(config)
    return model, lambda ids: model(ids, use_cache=False).logits


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"num_attention_heads": 2, "num_hidden_layers": 1}
    model = BertModel(BertConfig(vocab_size=50, hidden_size=16, intermediate_size=24, **sizes))
    return model, lambda ids: model(ids, attention_mask=ids > 3).pooler_output


@pytest.mark.parametrize("make", [llama, bert])
@pytest.mark.sampled(1)
def test_a_text_model_takes_any_batch_and_length_also_without_torch(make, tmp_path):
    inner, function = make()
    model = Wrapped(function)
    model.inner = inner.eval()
    # With a named length, torch 2.11 refuses Llama over a guard that it cannot prove.
    shapes = [{0: BATCH, 1: Dim.DYNAMIC(min=3, max=64)}]
    converted(model, torch.randint(50, (2, 7)), shapes=shapes).save(tmp_path)
    ids, other = torch.randint(50, (1, 3)), torch.randint(50, (5, 64))
    program = stablehlo.StableHLOGraphModule.load(tmp_path)
    assert_close(program(ids), model(ids))
    assert_close(
        torch.from_numpy(torch_xlaplugin_loader.load(tmp_path)(other.numpy())), model(other)
    )
    with pytest.raises(IndexError, match=r"aten::embedding got an index outside \[0, 50\)"):
        program(ids + 50).cpu()


def test_a_convolutional_network_with_buffers_that_change():
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2), nn.Softmax(1)),
    )
    for mode in False, True:
        program = converted(model.train(mode), torch.randn(2, 3, 8, 8), shapes=[{0: BATCH}])
        for x in torch.randn(3, 3, 8, 8), torch.randn(6, 3, 8, 8):
            assert_close(program(x), model(x))
    (index,) = (i for i, w in enumerate(program._program.weights) if w.names == ["1.running_var"])
    assert_close(torch.tensor(program._runner.weight(index)), model[1].running_var)


def test_views_writes_and_sizes_as_numbers():
    def function(x, y):
        z = torch.cat([x, y[1:]])[::2] / x.shape[0]
        z[-1], z[:, 1:] = x[0], z[:, :2].tril()
        return (
            z.t().flatten(),
            y[-2:].split(2, 1),
            torch.arange(x.shape[0]),
            F.pad(x, (0, 0, 1, 2)).cumsum(0),
        )

    program = converted(
        Wrapped(function),
        torch.randn(4, 3),
        torch.randn(5, 3),
        shapes=[{0: LENGTH}, {0: LENGTH + 1}],
    )
    for length in 3, 8:
        x, y = torch.randn(length, 3), torch.randn(length + 1, 3)
        assert_close(program(x, y), function(x, y))
    with pytest.raises(ValueError, match=r"shape \[s0 \+ 1, 3\], where s0 is 8, but got \[8, 3\]"):
        program(x, x)
    with pytest.raises(ValueError, match="with s0 from 3 to 64, but got 2"):
        program(x[:2], y[:3])


def test_random_numbers():
    program = converted(
        Wrapped(lambda x: F.dropout(x, 0.25)), torch.ones(2, 9), shapes=[{0: BATCH}]
    )
    first, second = (program(torch.ones(500, 9)).cpu() for _ in range(2))
    assert first.count_nonzero() / 4500 == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(first, second)


def test_an_operator_that_needs_fixed_shapes_is_named():
    with pytest.raises(NotImplementedError, match=r"aten.nonzero.*override_tracing_arguments"):
        converted(Wrapped(torch.nonzero), torch.ones(3), shapes=[{0: BATCH}])


def test_a_trace_that_holds_for_some_sizes_only_is_refused():
    model = Wrapped(lambda x: x + 1 if x.shape[0] % 2 else x - 1)
    with pytest.raises(NotImplementedError, match="holds only where"):
        converted(model, torch.ones(3), shapes=[{0: Dim.AUTO}])


@pytest.mark.parametrize(("shapes", "version"), [({}, 1), ({0: BATCH}, 2)])
def test_a_file_has_the_oldest_version_that_can_hold_it(shapes, version, tmp_path):
    converted(nn.Linear(2, 2), torch.ones(3, 2), shapes=[shapes]).save(tmp_path)
    manifest = json.loads(zipfile.ZipFile(tmp_path / "stablehlo.zip").read("manifest.json"))
    assert manifest["version"] == version


def test_strides_pooling_and_resizing_take_any_height_and_width():
    model = nn.Sequential(
        *(nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Upsample(scale_factor=1.5)),
        *(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.ConvTranspose2d(2, 2, 2, 2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveMaxPool2d(3)),
    )
    # torch 2.11's trace of a strided pool holds for only even sizes, or only odd ones.
    unit = 4 if torch.__version__ < "2.12" else 1
    height, width = (
        unit * Dim(name, min=4, max=64) if unit > 1 else Dim.DYNAMIC(min=16, max=256)
        for name in "hw"
    )
    shapes = [{0: Dim.DYNAMIC, 2: height, 3: width}]
    program = converted(model, torch.randn(2, 1, 32, 24), shapes=shapes)
    for x in torch.randn(1, 1, 21 * unit, 35 * unit), torch.randn(3, 1, 64, 16):
        assert_close(program(x), model(x))


@pytest.mark.parametrize("shapes", [{}, {0: BATCH}], ids=["fixed", "open"])
def test_a_program_has_eagers_arithmetic_also_without_torch(shapes, tmp_path):
    model = Wrapped(lambda x, y: ((x / 41).long(), y.amax(), (x / 9).exp().log().isinf()))
    x, y = torch.arange(8192.0) * 41, torch.ones(8192).index_fill(0, torch.tensor(7), torch.nan)
    program = converted(model, x, y, shapes=[shapes, shapes])
    program.save(tmp_path)
    assert_close(program(x, y), model(x, y))
    alone = torch_xlaplugin_loader.load(tmp_path)(x.numpy(), y.numpy())
    assert_close(list(map(torch.from_numpy, alone)), model(x, y))
