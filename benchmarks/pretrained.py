"""Jobs of about half a minute on pretrained models, which are downloaded from the Hugging Face Hub.

Their texts are the paragraphs of Python's own help, and their photos are crops of scikit-learn's.
"""

import random
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F

# It gets the device, and gives a checksum.
Timed = Callable[[str], float]


def _load(kind: str, name: str) -> Any:
    import transformers  # The other jobs start sooner without it.

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def _paragraphs(count: int) -> list[str]:
    texts = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return random.Random(0).choices(sorted({text for text in texts if len(text) > 40}), k=count)


def _batches(name: str, count: int, rows: int) -> Iterator[dict[str, torch.Tensor]]:
    """Each is as long as its longest text."""
    tokenizer, texts = _load("AutoTokenizer", name), _paragraphs(count * rows)
    options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
    return (dict(tokenizer(texts[i : i + rows], **options)) for i in range(0, len(texts), rows))


def _moved(batch: dict[str, torch.Tensor], device: str) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device) for name, tensor in batch.items()}


def chat() -> Timed:
    """SmolLM2-135M-Instruct answers 8 questions, with 64 tokens each."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = _load("AutoModelForCausalLM", name), _load("AutoTokenizer", name)
    chats = [[{"role": "user", "content": f"Explain this: {text}"}] for text in _paragraphs(8)]
    form = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    prompts = [dict(tokenizer.apply_chat_template(each, **form)) for each in chats]
    options = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False}

    def timed(device: str) -> float:
        model.to(device)
        return sum(model.generate(**_moved(p, device), **options)[0, -60].item() for p in prompts)

    return timed


def embedding() -> Timed:
    """all-MiniLM-L6-v2 embeds 1,600 paragraphs, in batches of 32."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, batches = _load("AutoModel", name), list(_batches(name, 50, 32))

    @torch.no_grad()
    def timed(device: str) -> float:
        model.to(device)
        total = 0.0
        for batch in (_moved(each, device) for each in batches):
            states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            total += F.normalize(states.sum(1)).cpu().abs().sum().item()
        return total

    return timed


def fine_tuning() -> Timed:
    """DistilBERT learns a label in 16 steps of 8 paragraphs, with its dropout and AdamW."""
    name = "distilbert/distilbert-base-uncased"
    model, batches = _load("AutoModelForSequenceClassification", name), list(_batches(name, 16, 8))

    def timed(device: str) -> float:
        # The devices draw different masks, so only the untrained model can be compared.
        with torch.no_grad():
            check = model.to(device)(**_moved(batches[0], device)).logits.abs().sum().item()
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5)
        for batch in (_moved(each, device) for each in batches):
            loss = model(**batch, labels=(batch["attention_mask"].sum(1) > 40).long()).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            assert loss.item() < 2
        return check

    return timed


def photos() -> Timed:
    """ResNet-50 classifies 320 photos, in batches of 8."""
    from sklearn.datasets import load_sample_images

    model = _load("AutoModelForImageClassification", "microsoft/resnet-50")
    wholes = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    corners = torch.randint(200, (320, 2)).tolist()
    crops = [wholes[i % 2][:, y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]

    @torch.no_grad()
    def timed(device: str) -> float:
        model.to(device)
        batches = (torch.stack(crops[i : i + 8]) / 64 - 2 for i in range(0, len(crops), 8))
        return sum(model(x.to(device)).logits.softmax(1).amax(1).sum().item() for x in batches)

    return timed
