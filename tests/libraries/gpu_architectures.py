"""Compiles an AMP training step of stock architectures for GPUs, at odd sizes. Nothing is run.

    python tests/libraries/gpu_architectures.py [--gpus h100 a100] [MODEL_TYPE ...]

Each has its stock widths and dropout, and at most two layers. Half use float16 with a gradient
scaler, and half bfloat16. A dry run compiles each, in a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROWS, LENGTH = 3, 251

KINDS = {
    "AutoModelForCausalLM": "gpt2 gpt_neox opt bloom llama qwen3 gemma2 phi3 mixtral mamba",
    "AutoModelForMaskedLM": "bert deberta-v2 modernbert albert",
    "AutoModelForSeq2SeqLM": "t5 bart",
    "AutoModelForImageClassification": (
        "resnet convnext mobilenet_v2 efficientnet regnet vit swin beit dinov2"
    ),
    "AutoModelForSemanticSegmentation": "segformer",
    "AutoModelForSpeechSeq2Seq": "whisper",
    "AutoModelForAudioClassification": "wav2vec2 audio-spectrogram-transformer",
    "AutoModel": "clip",
}
ARCHITECTURES = {name: kind for kind, names in KINDS.items() for name in names.split()}

# What the published checkpoints set, and the default configurations lack.
SETTINGS = {
    "t5": {"decoder_start_token_id": 0},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
}


def shallow(config):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if hasattr(value, "model_type"):
            shallow(value)
        elif type(value) is int and name.endswith(("n_layer", "_layers")) and "conv" not in name:
            value = value if "feat_extract" in name else min(value, 2)
        elif name in ("depths", "num_block_repeats"):
            value = [min(depth, 2) for depth in value]
        elif name == "layer_types" and value and len(value) == layers:
            value = value[:2]
        vars(config)[name] = value
    return config


def batch_for(model_type, config):
    import torch

    def ids(length):
        return torch.randint(4, 1000, (ROWS, length))

    kind, classes = ARCHITECTURES[model_type], torch.randint(2, (ROWS,))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [200], [77]])).long()
    if kind.endswith("LM"):
        labels = ids(63 if "Seq2Seq" in kind else LENGTH)
        return {"input_ids": ids(LENGTH), "attention_mask": mask, "labels": labels}
    if model_type == "whisper":
        return {"input_features": torch.randn(ROWS, 80, 3000), "labels": ids(63)}
    if "Audio" in kind:
        shape = (31_999,) if model_type == "wav2vec2" else (config.max_length, config.num_mel_bins)
        return {"input_values": torch.randn(ROWS, *shape), "labels": classes}
    if model_type == "clip":
        images = torch.randn(ROWS, 3, 224, 224)
        return {"input_ids": ids(63), "pixel_values": images, "return_loss": True}
    # Their table of positions fixes the size of an image, for an odd number of tokens.
    size = (224, 224) if model_type in ("vit", "beit") else (227, 251)
    labels = torch.randint(2, (ROWS, *size)) if "Segmentation" in kind else classes
    return {"pixel_values": torch.randn(ROWS, 3, *size), "labels": labels}


def train(model_type):
    import torch
    import transformers

    import torch_xlaplugin as xla
    from torch_xlaplugin.debug import metrics

    config = shallow(transformers.AutoConfig.for_model(model_type))
    config.update(SETTINGS.get(model_type, {}))
    with torch.device("xla"):
        model = getattr(transformers, ARCHITECTURES[model_type]).from_config(config).train()
    model.to("xla")  # A parameter made by `torch.Tensor(size)` ignores the default device.
    xla.sync()
    dtype = (torch.float16, torch.bfloat16)[list(ARCHITECTURES).index(model_type) % 2]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("xla", enabled=dtype == torch.float16)
    batch = batch_for(model_type, config)
    batch = {name: x.to("xla") if torch.is_tensor(x) else x for name, x in batch.items()}
    with torch.autocast("xla", dtype):
        loss = model(**batch).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    xla.sync(wait=True)
    print(", ".join([str(dtype).removeprefix("torch."), *metrics.executed_fallback_ops()]))


def compile_for(gpu, model_type):
    """Says whether every program compiled."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "programs.json")
        options = ["--gpu", gpu, "--no-compute", "--json", report, __file__, "--train", model_type]
        run = subprocess.run(
            [sys.executable, "-m", "torch_xlaplugin.debug.dry_run", *options],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "XLA_PERSISTENT_CACHE_PATH": folder},
            capture_output=True,
            text=True,
        )
        programs = json.loads(report.read_text()) if report.exists() else []
    if run.returncode:
        verdict = f"FAILED with status {run.returncode}\n{run.stderr[-2000:]}"
    else:
        kernels = sum(program["kernels"] for program in programs)
        retries = {f"retried with {program['retry']}" for program in programs if program["retry"]}
        parts = run.stdout.splitlines()[-2], f"{len(programs)} programs", f"{kernels} kernels"
        verdict = ", ".join([*parts, *retries])
    print(f"{model_type} for {gpu}: {verdict}", flush=True)
    return not run.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--gpus", nargs="+", default=["h100", "a100"])
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train)
    cases = [(gpu, model_type) for gpu in options.gpus for model_type in options.types]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda case: compile_for(*case), cases))
    print(f"{sum(results)} of {len(results)} compiled.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
