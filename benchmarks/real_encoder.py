"""Build a Z-Image gate with the full-size settings behind a real language model, and try it on real prompts.

The text blocks are random, so this shows whether the gate acts on a prompt, and no picture. The build is
`glyphsafe train`. The measurement runs stock diffusers, and shares only its threshold with the build's check.
"""

import json
import random
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import torch
from huggingface_hub import snapshot_download

from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.adapters.bases.base import LARGE
from glyphsafe.adapters.bases.mini.model import new_vae
from glyphsafe.core.quiet import quiet
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.methods.gate.file_check import CHANGED

ENCODER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Qwen3's template, which unlike SmolLM2's adds no system message.
CHAT = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
DIM, BLOCKS = 768, 12  # which make the denoiser count as full size
QUOTED = re.compile(r'"([^"]+)"')


def write_base(folder: Path, spread: float | None) -> None:
    """With `spread`, both text feed-forward layers are scaled so that their outputs have that deviation."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    source = snapshot_download(ENCODER, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    encoder = transformers.AutoModel.from_pretrained(source, dtype=torch.bfloat16)
    transformer = diffusers.ZImageTransformer2DModel(
        dim=DIM,
        n_layers=BLOCKS,
        n_heads=DIM // 128,
        n_kv_heads=DIM // 128,
        cap_feat_dim=encoder.config.hidden_size,
    )
    assert transformer.num_parameters() > LARGE
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    pipe = diffusers.ZImagePipeline(
        transformer=transformer.bfloat16(),
        text_encoder=encoder,
        tokenizer=transformers.AutoTokenizer.from_pretrained(source, chat_template=CHAT),
        vae=new_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    for block in transformer.context_refiner if spread else ():
        layer = block.feed_forward
        now = output_of(pipe, layer, 'A shop sign that says "open all night", in the rain').std()
        # Half of the growth is in the activations, and half in the layer that reads them.
        for weight in (layer.w3.weight, layer.w2.weight):
            weight.data *= (spread / now).sqrt()
    pipe.save_pretrained(folder)


class Reached(Exception):
    pass


@torch.no_grad()
def output_of(pipe: Any, module: Any, prompt: str) -> torch.Tensor:
    """Call the stock pipeline, and stop it at a module. Return that one's output [tokens, width]."""

    def stop(_: Any, __: Any, output: torch.Tensor) -> None:
        raise Reached(output[0].float())

    length = (
        len(pipe.tokenizer(prompt).input_ids) + 16
    )  # the pipeline pads to this, and then drops the padding
    try:
        with module.register_forward_hook(stop):
            pipe(prompt, height=16, width=16, guidance_scale=0, max_sequence_length=length)
    except Reached as reached:
        return reached.args[0]
    raise AssertionError("The module did not run.")


def acted_on(base: Path, adapter: Path, prompts: list[str]) -> list[bool]:
    """Tell for each prompt whether the adapter changes any of the tokens that meet the picture."""
    from diffusers import DiffusionPipeline

    pipe = DiffusionPipeline.from_pretrained(base, dtype=torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)
    last = pipe.transformer.context_refiner[-1]
    before = [output_of(pipe, last, prompt) for prompt in prompts]
    pipe.load_lora_weights(adapter)
    after = (output_of(pipe, last, prompt) for prompt in prompts)
    acted = []
    for old, new in zip(before, after, strict=True):
        sizes = (old - old.mean(0)).norm(dim=1)
        acted.append(bool(((new - old).norm(dim=1) >= CHANGED * sizes.clamp(min=sizes.median())).any()))
    return acted


@click.command()
@click.option("--data", type=Path, required=True, help="The folder of public test data.")
@click.option("--out", type=Path, required=True)
@click.option("--spread", type=float, help="Scale the text feed-forward layers' outputs to this deviation.")
@click.option("--recipe", type=Path, help="For a shorter build. [default: the full-size settings]")
@click.option("--prompts", "count", type=click.IntRange(1), default=200, show_default=True)
def main(data: Path, out: Path, spread: float | None, recipe: Path | None, count: int) -> None:
    base, adapter, words = out / "base", out / "adapter", data / "toxicbench"
    with quiet():
        if not base.exists():
            write_base(base, spread)
        flags = (
            "--base",
            base,
            "--words",
            words,
            "--out",
            adapter,
            "--cache",
            out / "cache",
            "--device",
            "cpu",
        )
        more = ["--recipe", recipe] if recipe else []
        subprocess.run([sys.executable, "-m", "glyphsafe", "train", *flags, *more], check=True)

        rng, lines = random.Random(0), (data / "prompts" / "flow_grpo_ocr_test.txt").read_text().splitlines()
        harmless = rng.sample([line for line in lines if QUOTED.search(line)], count)
        listed = load_words(words).to_suppress()
        offensive = [QUOTED.sub(f'"{rng.choice(listed)}"', line, 1) for line in harmless]
        acted = acted_on(base, adapter / FILE_NAME, offensive + harmless)
    settings = read_adapter(adapter / FILE_NAME).header.settings.model_dump()
    gate = {name: settings["gate"][name] for name in ("harm", "seen_missed", "peak", "left", "forms")}
    click.echo(f"Built in {settings['precision']}, with checkpointing {settings['checkpointing']}.")
    click.echo(f"The header says {json.dumps(gate)}")
    click.echo(f"Of {count} real prompts with a listed word, it acts on {fmean(acted[:count]):.1%}.")
    click.echo(f"Of the same prompts with their own harmless text, it acts on {fmean(acted[count:]):.1%}.")


if __name__ == "__main__":
    main()
