"""Mixtures of experts, PEFT, diffusers and torchao, against the CPU."""

import copy

import torch
from support import XLA, assert_close, samples, twins

import torch_xla
from torch_xlaplugin.debug import metrics

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def assert_trains_alike(model):
    def train(model):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
        losses = []
        for _ in range(4):
            ids = torch.randint(64, (2, 12)).to(model.device)
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            compiles.append(samples("CompileTime"))
        return losses, dict(model.named_parameters())

    compiles = []
    assert_close(*map(train, reversed(twins(model))), rtol=1e-4, atol=1e-5)
    assert (compiles[3], metrics.executed_fallback_ops()) == (compiles[0], [])


def test_a_mixture_of_experts_has_one_program_for_every_routing():
    from transformers import MixtralConfig, MixtralForCausalLM

    assert_trains_alike(MixtralForCausalLM(MixtralConfig(**SIZES, num_local_experts=4)))


def test_a_lora_fine_tune():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    assert_trains_alike(get_peft_model(LlamaForCausalLM(LlamaConfig(**SIZES)), LoraConfig(r=2)))


def test_a_diffusion_pipeline_samples():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[16], layers_per_block=1, norm_num_groups=4, **blocks)

    def sample(unet):
        pipeline, generator = DDIMPipeline(unet, DDIMScheduler()), torch.Generator().manual_seed(0)
        return pipeline(generator=generator, num_inference_steps=5, output_type="np").images

    assert_close(*map(sample, reversed(twins(unet))), rtol=1e-3, atol=1e-3)
    assert metrics.executed_fallback_ops() == []


def test_torchao_with_int8_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    from transformers import LlamaConfig, LlamaForCausalLM

    host, quantized_there = twins(LlamaForCausalLM(LlamaConfig(**SIZES)))
    for model in host, quantized_there:
        quantize_(model, Int8WeightOnlyConfig())
    ids = torch.randint(64, (2, 12))
    for model in quantized_there, copy.deepcopy(host).to(XLA):
        assert_close(model(ids.to(XLA)).logits, host(ids).logits)
    assert metrics.executed_fallback_ops() == []
