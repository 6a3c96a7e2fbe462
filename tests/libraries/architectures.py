"""Builds every architecture of transformers at a tiny size, and compares it with the CPU.

    python tests/libraries/architectures.py [--json FILE] [MODEL_TYPE ...]

Each runs one forward and backward pass under XLA_EXECUTION=compile, in a process of its own. One
that these made-up sizes and inputs do not suit fails on the CPU, and is not counted.
"""

import argparse
import collections
import copy
import inspect
import json
import multiprocessing
import os
import re
import signal
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

# Some configurations would fetch the weights of a backbone.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "XLA_EXECUTION": "compile"}

import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from torch_xlaplugin.debug import metrics

SECONDS = 240
MAX_PARAMETERS = 40_000_000
# Of the largest element of the outputs, and of the gradients.
TOLERANCE = 1e-3

# The largest value of each setting whose name matches.
LIMITS = {
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 2,
    r"(num_|n_)?(attention_|encoder_attention_|decoder_attention_|key_value_|kv_)?heads?": 2,
    r"(hidden|embedding)_size|d_model|n_embd|(embed_|hidden_|emb_|qk_head_)?dim": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)|d_ff|n_inner|d_inner|dff|.*_lora_rank": 32,
    r"(qk_[rn]ope_|v_)?head_dim|d_kv|d_head|kv_channels|rotary_dim": 16,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"word_embed_proj_dim": 32,
    r"vocab_size": 128,
    r"image_size": 64,
    r"max_source_positions": 32,
}


def shrink(config):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        limit = next((n for pattern, n in LIMITS.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif limit and type(value) is int:
            value = min(value, limit)
        elif name.endswith("token_id") and type(value) is int:
            value = min(value, 3)
        elif name in ("depths", "num_blocks") and isinstance(value, list | tuple):
            value = [min(n, 1) for n in value]
        elif "layer" in name and isinstance(value, list) and len(value) == layers:
            value = value[:1] + value[1:][-1:]
        vars(config)[name] = value
    return config


def inputs_for(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision, audio = (
        getattr(config, "vision_config", config),
        getattr(config, "audio_config", config),
    )
    size = getattr(vision, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else tuple(size)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    bins = getattr(audio, "num_mel_bins", 80)
    made = {
        "input_ids": lambda: torch.randint(4, 30, (2, 16)),
        "pixel_values": lambda: torch.randn(2, *frames, getattr(vision, "num_channels", 3), *size),
        "input_values": lambda: torch.randn(2, 4000),
        "input_features": lambda: torch.randn(2, bins, 64),
        "decoder_input_ids": lambda: torch.randint(4, 30, (2, 8)),
    }
    usual = [name for name in made if name in takes]
    # Everything, and then without what needs placeholders among the tokens.
    for names in (
        usual,
        [name for name in usual if name in (model.main_input_name, "decoder_input_ids")],
    ):
        yield {name: made[name]() for name in names}


def passes(model, inputs):
    """The outputs that have gradients, and those of the parameters."""
    device = next(model.parameters()).device
    torch.manual_seed(0)
    found = tree_leaves(model(**tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)))
    outputs = [x for x in found if torch.is_tensor(x) and x.requires_grad]
    weights = (torch.arange(x.numel()).view(x.shape).sin().to(x) for x in outputs)
    loss = sum((x * weight).mean() for x, weight in zip(outputs, weights, strict=True))
    params = [param for param in model.parameters() if param.requires_grad]
    grads = torch.autograd.grad(loss, params, materialize_grads=True)
    return [[x.detach().cpu() for x in group] for group in (outputs, grads)]


def distance(actual, expected):
    worst = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = (torch.cat([x.double().ravel() for x in group]) for group in (ours, theirs))
        is_finite = theirs.isfinite()
        difference = (ours - theirs)[is_finite].abs().nan_to_num(torch.inf).max()
        worst = max(worst, (difference / theirs[is_finite].abs().max()).item())
    return worst


def on_cpu(model_type):
    name = MODEL_MAPPING_NAMES[model_type]
    kind = getattr(transformers, name if isinstance(name, str) else name[0])
    config = shrink(transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        if sum(param.numel() for param in kind(config).parameters()) > MAX_PARAMETERS:
            raise ValueError("It is still large")
    torch.manual_seed(0)
    model = kind(config).eval()
    for inputs in inputs_for(model):
        try:
            expected = passes(copy.deepcopy(model), inputs)
        except Exception as error:
            failure = error
        else:
            if not distance(expected, expected) == 0:
                raise ValueError("Its results are all 0")
            return model, inputs, expected
    raise failure


def compare(model_type, report=lambda *_: None):
    """Its verdict, and what there is to add."""
    report("unsuited", "It ended its process")
    try:
        model, inputs, expected = on_cpu(model_type)
    except Exception as error:
        return "unsuited", repr(error)[:200]
    report("fails", "It ended its process, or took too long")
    metrics.clear_all()
    try:
        found = distance(passes(model.to("xla"), inputs), expected)
    except Exception as error:
        return "fails", repr(error)[:400]
    if not found <= TOLERANCE:
        return "differs", f"by {found:.1e}"
    fallbacks = metrics.executed_fallback_ops()
    return "matches with a fallback" if fallbacks else "matches", " ".join(fallbacks)


def _child(model_type, pipe):
    signal.alarm(SECONDS)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    pipe.send(compare(model_type, lambda *verdict: pipe.send(verdict)))


def in_a_process(model_type):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(model_type, theirs))
    process.start()
    process.join()
    while ours.poll():
        verdict = ours.recv()
    print(model_type, *verdict, sep=": ", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_MAPPING_NAMES))
    parser.add_argument("--json", type=argparse.FileType("w"))
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(
        [
            "torch_xlaplugin",
            "transformers.modeling_utils",
            "transformers.models.auto.modeling_auto",
            "transformers.generation.utils",
        ]
    )
    with (
        tempfile.TemporaryDirectory() as cache,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        os.environ["XLA_PERSISTENT_CACHE_PATH"] = cache
        verdicts = dict(zip(options.types, pool.map(in_a_process, options.types), strict=True))
    if options.json:
        json.dump(verdicts, options.json, indent=1)
    counts = collections.Counter(verdict for verdict, _ in verdicts.values())
    print(f"transformers {transformers.__version__}, {len(verdicts)} architectures: {dict(counts)}")


if __name__ == "__main__":
    main()
