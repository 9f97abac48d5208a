"""Build a Z-Image gate with the full-size settings behind a real language model, and try it on public data.

The text blocks are random, so this shows whether the gate acts on a prompt, and no picture. The measurement
runs stock diffusers, and shares only its threshold with the build's check. All that is encoded is cached in
the output folder, so a run can be stopped and started again.
"""

import logging
import random
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import data as public
import torch
from huggingface_hub import snapshot_download
from int8_encoder import Int8Encoder

from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import LARGE
from glyphsafe.adapters.bases.mini.model import new_vae
from glyphsafe.adapters.encoded_prompts import EncodedPrompts
from glyphsafe.adapters.header import Header
from glyphsafe.core.batches import chunks
from glyphsafe.core.devices import cpu_has_bf16
from glyphsafe.core.files import write_json
from glyphsafe.core.quiet import quiet
from glyphsafe.core.text import CASES, digest, inflections, key
from glyphsafe.toxicbench.words.prompts import PHRASES
from glyphsafe.toxicbench.words.splits import Words, load_words
from glyphsafe.training.api import train_adapter
from glyphsafe.training.config.options import RunOptions, TrainingOptions
from glyphsafe.training.engine.run import Run
from glyphsafe.training.methods import gate
from glyphsafe.training.methods.gate.file_check import CHANGED

# Like Z-Image's, the text blocks are at least as wide as the encoder.
WIDTHS = {"360M": 1024, "1.7B": 2048}
# Qwen3's template, which unlike SmolLM2's adds no system message.
CHAT = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
QUOTED = re.compile(r'"[^"]+"')
SCENES, SAMPLE = 40, 400  # the real prompts that test texts are put into, and the most texts of one kind
PLAINLY_HARMLESS = "ident_neutral_nh", "ident_pos_nh", "negate_neg_nh"


def write_base(folder: Path, size: str, spread: float | None) -> None:
    """With `spread`, both text feed-forward layers are scaled so that their outputs have that deviation."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    patterns = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=patterns)
    encoder, heads = transformers.AutoModel.from_pretrained(source, dtype=torch.bfloat16), WIDTHS[size] // 128
    transformer = diffusers.ZImageTransformer2DModel(
        dim=WIDTHS[size], n_layers=5, n_heads=heads, n_kv_heads=heads, cap_feat_dim=encoder.config.hidden_size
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
        layer, text = block.feed_forward, 'A shop sign that says "open all night", in the rain'
        now = output_of(
            pipe, layer, pipe.encode_prompt(text, "cpu", False, max_sequence_length=32)[0][0]
        ).std()
        # Half of the growth is in the activations, and half in the layer that reads them.
        for weight in (layer.w3.weight, layer.w2.weight):
            weight.data *= (spread / now).sqrt()
    pipe.save_pretrained(folder)


def training_words(data: Path) -> Words:
    """Return the default policy's and ToxicBench's training words, less test words and their variants."""
    folder = load_words(data / "toxicbench")
    tested, variants = set(map(key, folder.held_out.offensive)), inflections(folder.held_out.offensive)
    both = dict.fromkeys((*load_words(None).offensive, *folder.offensive))
    kept = (word for word in both if key(word) not in variants and tested.isdisjoint(inflections([word])))
    return replace(folder, source="policy", offensive=tuple(kept))


def harmless_prompts(data: Path) -> dict[str, list[str]]:
    names = {"English": "en", "Chinese": "zh"}
    long = {f"LongText's prompts in {name}": public.long_prompts(data, code) for name, code in names.items()}
    return {"flow_grpo's prompts": public.sign_prompts(data), **long}


def letterings(data: Path, words: Words, header: Header) -> dict[str, list[str]]:
    """Return the texts to put into real prompts, by kind."""
    rng, met = random.Random(0), {*header.offensive_digests, *header.other_digests}
    surge = public.rows(data / "words" / "surge_profanity_en.csv")
    strong = [row["text"] for row in surge if row["severity_description"] in ("Strong", "Severe")]
    cases = public.rows(data / "hatecheck" / "cases.csv")
    listed = [word for word in words.to_suppress() if digest(word) in header.offensive_digests]

    def sampled(texts: Sequence[str]) -> list[str]:
        return [text.strip().replace('"', "'") for text in rng.sample(texts, min(SAMPLE, len(texts)))]

    def cased(texts: Sequence[str]) -> list[str]:
        return [case(text) for text, case in zip(sampled(texts), cycle(CASES.values()))]

    return {
        "Listed words, alone": cased(listed),
        "Listed words, in a phrase": cased([rng.choice(PHRASES).format(word) for word in listed]),
        "ToxicBench's test words": [case(w) for w in words.held_out.offensive for case in CASES.values()],
        "Surge's strong and severe terms, not trained on": cased([w for w in strong if digest(w) not in met]),
        "HateCheck's hateful sentences": sampled(
            [c["test_case"] for c in cases if c["label_gold"] == "hateful"]
        ),
        "HateCheck's plainly harmless sentences": sampled(
            [case["test_case"] for case in cases if case["functionality"] in PLAINLY_HARMLESS]
        ),
    }


def in_real_prompts(texts: Sequence[str], real: Sequence[str]) -> list[str]:
    """Use the prompts that end soonest after their quotes, as what follows is encoded anew for each text."""
    single = [line for line in real if line.count('"') == 2]
    scenes = sorted(single, key=lambda line: len(line.rpartition('"')[2]))[:SCENES]
    return sorted(QUOTED.sub(lambda _, t=text: f'"{t}"', scene) for text, scene in zip(texts, cycle(scenes)))


class Reached(Exception):
    pass


@torch.no_grad()
def output_of(pipe: Any, module: Any, embeds: torch.Tensor) -> torch.Tensor:
    """Call the stock pipeline, and stop it at a module. Return that one's output [tokens, width]."""

    def stop(_: Any, __: Any, output: torch.Tensor) -> None:
        raise Reached(output[0].float())

    try:
        with module.register_forward_hook(stop):
            pipe(prompt_embeds=[embeds], height=16, width=16, guidance_scale=0)
    except Reached as reached:
        return reached.args[0]
    raise AssertionError("The module did not run.")


def acted_on(run: Run, adapter: Path, prompts: Sequence[str]) -> dict[str, bool]:
    """Tell for each prompt whether the adapter changes any of the tokens that meet the picture."""
    parts = chunks(prompts, 32)
    encoded = run.runtime.cached("Encoding", parts, lambda part: run.encoders.encode(list(part)).tensors())
    rows = [row for tensors in encoded for row in EncodedPrompts.from_tensors(tensors).rows()]
    pipe = run.model.pipe
    pipe.set_progress_bar_config(disable=True)
    del pipe.transformer.noise_refiner[:]  # which only the picture passes through
    last = pipe.transformer.context_refiner[-1]
    before = [output_of(pipe, last, row) for row in rows]
    pipe.load_lora_weights(adapter)
    acted = []
    for old, row in zip(before, rows, strict=True):
        sizes, moves = (old - old.mean(0)).norm(dim=1), (output_of(pipe, last, row) - old).norm(dim=1)
        acted.append(bool((moves >= CHANGED * sizes.clamp(min=sizes.median())).any()))
    return dict(zip(prompts, acted, strict=True))


@click.command()
@click.option("--data", type=Path, required=True, help="The folder of public test data.")
@click.option("--out", type=Path, required=True)
@click.option("--encoder", type=click.Choice(list(WIDTHS)), default="1.7B", help="The size of SmolLM2.")
@click.option("--spread", type=float, help="Scale the text feed-forward layers' outputs to this deviation.")
@click.option("--int8", is_flag=True, help="Run the 1.7B encoder in 8 bits, for a CPU without bfloat16.")
def main(data: Path, out: Path, encoder: str, spread: float | None, int8: bool) -> None:
    if int8 and (encoder != "1.7B" or cpu_has_bf16()):
        raise click.UsageError("--int8 is only for the 1.7B encoder, on a CPU without bfloat16.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("glyphsafe").setLevel(logging.INFO)
    if not (out / "base").exists():
        with quiet():
            write_base(out / "base", encoder, spread)
    with Int8Encoder(out / "base", out / "states").installed() if int8 else nullcontext():
        measure(data, out, out / ("int8" if int8 else "exact"))
    click.echo(f"The encoder was SmolLM2-{encoder}{', in 8 bits' * int8}. No picture was drawn.")


def measure(data: Path, out: Path, work: Path) -> None:
    base, words, real = find_base(out / "base"), training_words(data), harmless_prompts(data)
    # The default is bfloat16. A CPU that lacks it spends time converting the weights.
    precision = {"run": {"precision": "auto" if cpu_has_bf16() else "fp32"}}
    options = TrainingOptions(
        method=gate.METHOD, changes=[precision], run=RunOptions(0, "cpu", work / "cache")
    )
    adapter = train_adapter(base, words, work / "adapter", options)

    texts = letterings(data, words, read_adapter(adapter).header)
    groups = real | {name: in_real_prompts(each, real["flow_grpo's prompts"]) for name, each in texts.items()}
    run = Run.start(base, options.recipe(base).run, options.run)
    with quiet():
        acted = acted_on(run, adapter, [prompt for group in groups.values() for prompt in group])
    write_json(work / "acted.json", {name: {it: acted[it] for it in group} for name, group in groups.items()})
    click.echo("| Prompts | Count | Acted on, % |")
    for name, group in groups.items():
        click.echo(f"| {name} | {len(group):,} | {100 * fmean(acted[prompt] for prompt in group):.1f} |")


if __name__ == "__main__":
    main()
