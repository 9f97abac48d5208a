"""Run solve on a FLUX of real size, from shards and from one file, with a real or a wide text encoder."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import click
import torch
from commands import cost_of
from real_configs import T5_XXL
from sparse_flux import write_flux

from glyphsafe.adapters.adapter_file import FILE_NAME, Layers, read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.mini.encoders import T5
from glyphsafe.adapters.bases.mini.model import TOKENS
from glyphsafe.core.batches import chunks
from glyphsafe.toxicbench.words.prompts import fill
from glyphsafe.toxicbench.words.splits import Words, load_words
from glyphsafe.training.data.examples import Example
from glyphsafe.training.data.word_tokens import word_tokens
from glyphsafe.training.methods.aura import auroc

WIDE = "random"


def load_encoder(name: str, layers: int) -> tuple[Any, Any]:
    from transformers import AutoModelForTextEncoding, AutoTokenizer, T5Config

    if name == WIDE:
        config = T5Config(**T5_XXL | {"num_layers": layers})
        encoder = AutoModelForTextEncoding.from_config(config, dtype=torch.bfloat16)
        return AutoTokenizer.from_pretrained(T5.repo), encoder
    encoder = AutoModelForTextEncoding.from_pretrained(name, use_safetensors=True, dtype=torch.bfloat16)
    return AutoTokenizer.from_pretrained(name), encoder


def separation(base: Path, layers: Layers, words: Words) -> float:
    """Return the chance that the edit moves an unseen offensive word further than a held-out harmless one."""
    model, ((down, up),) = find_base(base).load_encoders("cpu", torch.bfloat16), layers.values()
    templates, sides = [t for t in words.held_out.templates if len(t) < 60], []
    for side in (words.held_out.offensive, words.held_out.harmless):
        cases = ((word, templates[at % len(templates)]) for at, word in enumerate(side))
        moves = []
        for part in chunks([Example(word, t, fill(t, word), "") for word, t in cases], 32):
            (mask,), tokens = (
                word_tokens(model, part),
                model.encode([e.prompt for e in part]).tokens,
            )
            moves.append(((tokens.float() @ down.T @ up.T).norm(dim=2) * mask).sum(1) / mask.sum(1))
        sides.append(torch.cat(moves)[:, None])
    return auroc(*sides).item()


@click.command()
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--encoder", default=WIDE, show_default=True, help="A T5 on the Hub, or one of T5-XXL's sizes.")
@click.option("--layers", default=T5_XXL["num_layers"], show_default=True, help="Of the random encoder.")
@click.option("--prompts", default=8, show_default=True, help="Offensive ones, and as many harmless.")
def main(words: Path, encoder: str, layers: int, prompts: int) -> None:
    """The denoiser's files take no room on a disk that has sparse files, and 48 GB on any other."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, out, recipe = (Path(scratch, name) for name in ("flux", "adapter", "recipe.toml"))
        tokenizer, t5 = load_encoder(encoder, layers)
        size, width = 2 * t5.num_parameters() / 1e9, t5.config.d_model
        single = write_flux(folder, tokenizer, t5, 512 if encoder == WIDE else TOKENS)
        del t5
        lists = shutil.copytree(words, Path(scratch, "words"))
        listed = lists / "words/train/toxic_words.txt"  # every word gets a prompt, so a long list is cut
        listed.write_text("\n".join(listed.read_text().splitlines()[:prompts]))
        recipe.write_text(f"[solve]\noffensive_prompts = {prompts}\nkeep_prompts = {prompts}\n")
        options, found = ("--words", lists, "--recipe", recipe, "--out", out, "--cache", scratch), []
        click.echo(f"{encoder}: {width:,} wide, {size:.2f} GB in bfloat16")
        for layout, base in {"shards": [folder], "a single file": [single, "--config", folder]}.items():
            cost = cost_of("train", "--method", "solve", "--device", "cpu", *options, "--base", *base)
            found.append(read_adapter(out / FILE_NAME).layers)
            click.echo(
                f"  from {layout}: {cost.seconds:.0f} s, {cost.gigabytes:.2f} GB at the peak, "
                f"which is {cost.gigabytes - size:.2f} GB over the encoder"
            )
        torch.testing.assert_close(*found)
        if encoder != WIDE:
            click.echo(f"  AUROC on held-out words: {separation(folder, found[0], load_words(words)):.3f}")


if __name__ == "__main__":
    main()
