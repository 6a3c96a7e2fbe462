"""Pretrained models from Hugging Face. Only distilgpt2 runs, unless ALL_MODELS=1."""

import os

import pytest
import torch
from support import XLA, twins

from torch_xlaplugin.debug import metrics

large = pytest.mark.skipif(os.environ.get("ALL_MODELS") != "1", reason="set ALL_MODELS=1")

TOKENS = torch.tensor([[464, 3139, 286, 4881, 318, 257], [40, 588, 284, 4483, 617, 0]])
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]])
TEXT = {"input_ids": TOKENS, "attention_mask": MASK, "labels": TOKENS.where(MASK == 1, -100)}


def picture(size):
    pixels = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    return {"pixel_values": pixels, "labels": torch.tensor([7])}


def load(kind, name):
    import transformers

    return twins(getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).eval())


def assert_near(actual, expected, name, floor=0.0):
    """Deep float32 networks amplify rounding, so errors are judged against a tensor's norm."""
    error = (actual.cpu() - expected).norm()
    assert error <= 1e-3 * expected.norm() + floor, f"{name}: {error} of {expected.norm()}"


def assert_same_outputs_and_gradients(reference, model, inputs):
    expected = reference(**inputs)
    actual = model(**{name: tensor.to(XLA) for name, tensor in inputs.items()})
    expected.loss.backward()
    actual.loss.backward()
    assert_near(actual.logits, expected.logits, "logits")
    assert_near(actual.loss, expected.loss, "loss")
    # A key's bias has no effect on attention: its gradient is nothing but rounding.
    floor = 1e-6 * max(parameter.grad.norm() for parameter in reference.parameters())
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, name, floor)
    assert metrics.executed_fallback_ops() == []


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("CausalLM", "distilbert/distilgpt2"),
        pytest.param("Seq2SeqLM", "google-t5/t5-small", marks=large),
    ],
)
@pytest.mark.sampled(1)
def test_a_generative_model_matches_the_cpu_and_picks_the_same_tokens(kind, name):
    reference, model = load(kind, name)
    assert_same_outputs_and_gradients(reference, model, TEXT)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = reference.generate(TOKENS[:1], attention_mask=MASK[:1], **options)
    actual = model.generate(TOKENS[:1].to(XLA), attention_mask=MASK[:1].to(XLA), **options)
    assert actual.tolist() == expected.tolist()
    assert metrics.executed_fallback_ops() == []


@large
@pytest.mark.parametrize(
    ("kind", "name", "inputs"),
    [
        ("MaskedLM", "google-bert/bert-base-uncased", TEXT),
        ("ImageClassification", "microsoft/resnet-50", picture(64)),
        ("ImageClassification", "google/vit-base-patch16-224", picture(224)),
    ],
    ids=["bert", "resnet", "vit"],
)
def test_an_encoder_matches_the_cpu(kind, name, inputs):
    assert_same_outputs_and_gradients(*load(kind, name), inputs)
