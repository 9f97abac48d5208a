"""Fit the hate model's LoRA and head."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from glyphsafe.core.batches import chunks
from glyphsafe.core.devices import cpu_has_bf16
from glyphsafe.detector.text.hate import MOST_TOKENS, Scores, as_input

RANK, BATCH = 16, 48
LAYERS = r".*\.[1-9]\..*(query|value|dense)"  # without the first block, through which no gradient then flows
SMOOTHING = 0.02  # some of the public labels are wrong


class Stage(NamedTuple):
    texts: Sequence[str]
    targets: torch.Tensor  # [texts, 3], in the order of `Scores`, with NaN where unknown
    epochs: float
    learning_rate: float


def fit(tokenizer: Any, encoder: Any, stages: Iterable[Stage]) -> dict[str, torch.Tensor]:
    """Train through the stages in turn, and return the weights."""
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(0)
    device, half = encoder.device.type, encoder.device.type == "cuda" or cpu_has_bf16()
    encoder.set_attn_implementation("eager")  # on a CPU, its backward pass is much the faster
    encoder.to(torch.bfloat16 if half else torch.float32)
    inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LAYERS), encoder)
    head = torch.nn.Linear(encoder.config.hidden_size, len(Scores._fields), device=device)
    for weight in (weight for weight in encoder.parameters() if weight.requires_grad):
        weight.data = weight.data.float()
    for layer in encoder.modules():
        layer.cast_input_dtype_enabled = (
            False  # peft would copy each input to float32, only for autocast to undo it
        )
    for stage in stages:
        _train(tokenizer, encoder, head, stage)
    weights = {
        name.replace("lora_A.default.weight", "down").replace("lora_B.default.weight", "up"): weight
        for name, weight in encoder.named_parameters()
        if weight.requires_grad
    }
    weights |= head.state_dict(prefix="head.")
    return {name: weight.detach().half().cpu() for name, weight in weights.items()}


def _train(tokenizer: Any, encoder: Any, head: torch.nn.Linear, stage: Stage) -> None:
    (texts, targets, epochs, rate), device = stage, encoder.device.type
    trained = [weight for weight in (*encoder.parameters(), *head.parameters()) if weight.requires_grad]
    batches = _batches([len(ids) for ids in tokenizer(list(texts)).input_ids], epochs)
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
        (losses * wanted.isfinite()).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def _embed(tokenizer: Any, encoder: Any, texts: Sequence[str]) -> torch.Tensor:
    """Return the mean of each text's token states, as [texts, width]."""
    tokens = tokenizer(
        list(map(as_input, texts)), padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
    )
    states = encoder(**tokens.to(encoder.device)).last_hidden_state.float()
    present = tokens.attention_mask[..., None]
    return (states * present).sum(1) / present.sum(1)


def _batches(lengths: Sequence[int], epochs: float) -> list[Sequence[int]]:
    """Return the text numbers of each step. A step's texts are of about one length, to save padding."""
    rng, batches = random.Random(0), list[Sequence[int]]()
    for _ in range(int(epochs) + 1):
        epoch = chunks(sorted(range(len(lengths)), key=lambda at: lengths[at] + 3 * rng.random()), BATCH)
        batches += rng.sample(epoch, len(epoch))
    return batches[: round(epochs * len(epoch))]
