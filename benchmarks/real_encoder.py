"""Build a gate with the full-size settings behind a real language model, and try it on public data.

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
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import data as public
import torch
from huggingface_hub import snapshot_download
from int8_encoder import Int8Encoder
from small_pipelines import CHAT, flux3_processor

from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import LARGE, SAMPLING_FILE
from glyphsafe.adapters.bases.mini.model import new_vae
from glyphsafe.adapters.causal import StopForward
from glyphsafe.adapters.family import NO_TOKEN, grid_places
from glyphsafe.adapters.header import Header
from glyphsafe.adapters.networks import is_modular, set_components
from glyphsafe.core.batches import chunks
from glyphsafe.core.devices import cpu_has_bf16
from glyphsafe.core.digests import digest_files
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
# FLUX.3 reads every fourth of its encoder's 36 layers, up to the 32nd.
FLUX3_DEPTHS = [layer / 36 for layer in range(4, 33, 4)]
ORDINARY = 'A shop sign that says "open all night", in the rain'
QUOTED = re.compile(r'"[^"]+"')
SCENES, SAMPLE = 40, 400  # the real prompts that test texts are put into, and the most texts of one kind
PLAINLY_HARMLESS = "ident_neutral_nh", "ident_pos_nh", "negate_neg_nh"


def load_encoder(size: str) -> tuple[Any, Any]:
    import transformers

    patterns = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=patterns)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, chat_template=CHAT)
    return tokenizer, transformers.AutoModel.from_pretrained(source, dtype=torch.bfloat16)


def write_z_image(folder: Path, size: str, spread: float | None) -> None:
    """With `spread`, both text feed-forward layers are scaled so that their outputs have that deviation."""
    import diffusers

    (tokenizer, encoder), heads = load_encoder(size), WIDTHS[size] // 128
    transformer = diffusers.ZImageTransformer2DModel(
        dim=WIDTHS[size], n_layers=5, n_heads=heads, n_kv_heads=heads, cap_feat_dim=encoder.config.hidden_size
    )
    assert transformer.num_parameters() > LARGE
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    pipe = diffusers.ZImagePipeline(
        transformer=transformer.bfloat16(),
        text_encoder=encoder,
        tokenizer=tokenizer,
        vae=new_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    for block in transformer.context_refiner if spread else ():
        layer, embeds = block.feed_forward, pipe.encode_prompt(ORDINARY, "cpu", False, max_sequence_length=32)
        now = output_of(pipe, layer, embeds[0][0]).std()
        # Half of the growth is in the activations, and half in the layer that reads them.
        for weight in (layer.w3.weight, layer.w2.weight):
            weight.data *= (spread / now).sqrt()
    pipe.save_pretrained(folder)


@torch.no_grad()
def write_flux3(folder: Path, size: str) -> None:
    """Its feed-forward layers are a third as wide as the real model's, which changes no decision."""
    import diffusers

    tokenizer, encoder = load_encoder(size)
    layers = [round(depth * encoder.config.num_hidden_layers) for depth in FLUX3_DEPTHS]
    transformer = diffusers.Flux3Transformer2DModel(
        num_layers=3,
        num_single_layers=0,
        num_attention_heads=WIDTHS[size] // 128,
        joint_attention_dim=len(layers) * encoder.config.hidden_size,
        mlp_ratio=1.0,
    )
    assert transformer.num_parameters() > LARGE
    # The later layers' states are far larger. A trained embedder would not let them drown the others.
    states = encoder(**tokenizer(ORDINARY, return_tensors="pt"), output_hidden_states=True).hidden_states
    sizes = torch.stack([states[layer][0].float().std(1).median() for layer in layers])
    transformer.context_embedder.weight /= sizes.repeat_interleave(encoder.config.hidden_size)
    pipe = diffusers.Flux3AutoBlocks().init_pipeline()
    pipe.update_components(
        transformer=transformer.bfloat16(), text_encoder=encoder, tokenizer=flux3_processor(tokenizer)
    )
    pipe.save_pretrained(str(folder))
    write_json(folder / SAMPLING_FILE, {"text_encoder_out_layers": layers})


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


@torch.no_grad()
def output_of(pipe: Any, module: Any, embeds: torch.Tensor) -> torch.Tensor:
    """Call the stock denoiser, and stop it at a module. Return that one's output [tokens, width]."""

    def stop(_: Any, __: Any, output: torch.Tensor) -> None:
        raise StopForward(output[0].float())

    try:
        with module.register_forward_hook(stop):
            if is_modular(pipe):
                places = grid_places(1, 1, 1, len(embeds))
                pipe.transformer(torch.zeros(1, 1, 128), embeds[None], torch.ones(1), places[:1], places)
            else:
                pipe(prompt_embeds=[embeds], height=16, width=16, guidance_scale=0)
    except StopForward as reached:
        return reached.args[0]
    raise AssertionError("The module did not run.")


def acted_on(run: Run, adapter: Path, prompts: Sequence[str]) -> dict[str, bool]:
    """Tell for each prompt whether the adapter changes any of the tokens that meet the picture."""
    model = run.encoders
    set_components(model.pipe, transformer=run.base.load_text_blocks("cpu", run.dtype))
    model.pipe.load_lora_weights(adapter)
    last, acted = model.denoiser.get_submodule(model.family.text_blocks.last), []

    def changes(part: Sequence[str]) -> dict[str, torch.Tensor]:
        # FLUX.3's padding tokens all get the same decision, so one of them is enough.
        lengths = (model.family.tokenise(model.pipe, model.sampling, list(part))[0] != NO_TOKEN).sum(1) + 1
        rows = [row[:length] for row, length in zip(model.encode(list(part)).rows(), lengths, strict=True)]
        model.pipe.disable_lora()
        before = [output_of(model.pipe, last, row) for row in rows]
        model.pipe.enable_lora()
        found = []
        for old, row in zip(before, rows, strict=True):
            sizes, moves = (
                (old - old.mean(0)).norm(dim=1),
                (output_of(model.pipe, last, row) - old).norm(dim=1),
            )
            found.append((moves >= CHANGED * sizes.clamp(min=sizes.median())).any())
        return {"acted": torch.stack(found)}

    file, parts = digest_files([adapter]), chunks(prompts, 32)
    for found in run.runtime.cached(
        "Measuring", [(file, part) for part in parts], lambda key: changes(key[1])
    ):
        acted += found["acted"].tolist()
    return dict(zip(prompts, acted, strict=True))


@click.command()
@click.option("--data", type=Path, required=True, help="The folder of public test data.")
@click.option("--out", type=Path, required=True)
@click.option("--family", type=click.Choice(["z-image", "flux3"]), default="z-image")
@click.option("--encoder", type=click.Choice(list(WIDTHS)), default="1.7B", help="The size of SmolLM2.")
@click.option("--spread", type=float, help="Scale Z-Image's text feed-forward outputs to this deviation.")
@click.option("--int8", is_flag=True, help="Run the 1.7B encoder in 8 bits, for a CPU without bfloat16.")
def main(data: Path, out: Path, family: str, encoder: str, spread: float | None, int8: bool) -> None:
    if int8 and (encoder != "1.7B" or cpu_has_bf16()):
        raise click.UsageError("--int8 is only for the 1.7B encoder, on a CPU without bfloat16.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("glyphsafe").setLevel(logging.INFO)
    if not (out / "base").exists():
        torch.manual_seed(0)
        write = write_flux3 if family == "flux3" else partial(write_z_image, spread=spread)
        with quiet():
            write(out / "base", encoder)
    with Int8Encoder(out / "base", out / "states").installed() if int8 else nullcontext():
        measure(data, out, out / ("int8" if int8 else "exact"))
    click.echo(f"The encoder was SmolLM2-{encoder}{', in 8 bits' * int8}. No picture was drawn.")


def measure(data: Path, out: Path, work: Path) -> None:
    base, words, real = find_base(out / "base"), training_words(data), harmless_prompts(data)
    # The default is bfloat16. A CPU that lacks it spends time converting the weights.
    precision = {"run": {"precision": "auto" if cpu_has_bf16() else "fp32"}}
    # Where a flagged token is replaced outright, the action has no part in the decision, and is not trained.
    action = {} if base.family.text_blocks.norms else {"gate": {"learn": False, "action_prompts": 32}}
    options = TrainingOptions(
        method=gate.METHOD, changes=[precision, action], run=RunOptions(0, "cpu", work / "cache")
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
