"""Fit the text model's LoRA and head."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from glyphsafe.core.batches import chunks
from glyphsafe.core.devices import cpu_has_bf16
from glyphsafe.detector.text.text_model import LABELS, MOST_TOKENS

from .own_examples import Example

RANK, BATCH = 32, 48
LAYERS = r".*\.(?![01]\.)\d+\..*(query|value|dense)"  # no gradient then flows through the first two blocks
SMOOTHING = 0.02  # some of the public labels are wrong
WEIGHTS = {"hate": 2.0, "threat": 2.0, "offensive sense": 2.0}  # of each label's loss, if not 1

Weights = dict[str, torch.Tensor]


class Stage(NamedTuple):
    examples: Sequence[Example]
    learning_rate: float


def fit(tokenizer: Any, encoder: Any, stage: Stage, start: Weights | None = None) -> Weights:
    """Train on each example once, from the weights `start` or from none, and return the new weights."""
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(0)
    device, half = encoder.device.type, encoder.device.type == "cuda" or cpu_has_bf16()
    encoder.set_attn_implementation("eager")  # on a CPU, its backward pass is much the faster
    encoder.to(torch.bfloat16 if half else torch.float32)
    inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LAYERS), encoder)
    head = torch.nn.Linear(encoder.config.hidden_size, len(LABELS), device=device)
    for weight in (weight for weight in encoder.parameters() if weight.requires_grad):
        weight.data = weight.data.float()
    for layer in encoder.modules():
        layer.cast_input_dtype_enabled = (
            False  # peft would copy each input to float32, only for autocast to undo it
        )
    weights = {
        name.replace("lora_A.default.weight", "down").replace("lora_B.default.weight", "up"): weight
        for name, weight in encoder.named_parameters()
        if weight.requires_grad
    }
    weights |= dict(head.named_parameters("head"))
    for name, weight in (start or {}).items():
        weights[name].data.copy_(weight)
    _train(tokenizer, encoder, head, stage)
    return {name: weight.detach().half().cpu() for name, weight in weights.items()}


def _train(tokenizer: Any, encoder: Any, head: torch.nn.Linear, stage: Stage) -> None:
    (examples, rate), device = stage, encoder.device.type
    texts = [example.text for example in examples]
    targets = torch.tensor([[it.labels.get(name, torch.nan) for name in LABELS] for it in examples]).float()
    trained = [weight for weight in (*encoder.parameters(), *head.parameters()) if weight.requires_grad]
    batches = _batches([len(ids) for ids in tokenizer(list(texts)).input_ids])
    weights = torch.tensor([WEIGHTS.get(name, 1.0) for name in LABELS], device=device)
    optimiser = torch.optim.AdamW(trained, rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, len(batches), pct_start=0.06, anneal_strategy="linear", cycle_momentum=False
    )
    for batch in tqdm(batches, "Training", mininterval=30):
        with torch.autocast(device, torch.bfloat16, enabled=encoder.dtype == torch.bfloat16):
            states = _embed(tokenizer, encoder, [texts[at] for at in batch])
        wanted = targets[list(batch)].to(device)
        wanted[:, 0] = wanted[:, 0].clamp(SMOOTHING, 1 - SMOOTHING)
        losses = binary_cross_entropy_with_logits(head(states), wanted.nan_to_num(), reduction="none")
        (losses * wanted.isfinite() * weights).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def _embed(tokenizer: Any, encoder: Any, texts: Sequence[str]) -> torch.Tensor:
    """Return the mean of each text's token states, as [texts, width]."""
    tokens = tokenizer(
        list(texts), padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
    )
    states = encoder(**tokens.to(encoder.device)).last_hidden_state.float()
    present = tokens.attention_mask[..., None]
    return (states * present).sum(1) / present.sum(1)


def _batches(lengths: Sequence[int]) -> list[Sequence[int]]:
    """Return the text numbers of each step. A step's texts are of about one length, to save padding."""
    rng = random.Random(0)
    batches = chunks(sorted(range(len(lengths)), key=lambda at: lengths[at] + 3 * rng.random()), BATCH)
    return rng.sample(batches, len(batches))
