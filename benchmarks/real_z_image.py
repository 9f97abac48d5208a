"""Build a gate for a Z-Image of real size with random weights, on a CPU, and measure its memory and time.

Reading all the recipe's prompts takes hours. So a few, spread over the list, are read and timed, and stand in
for the rest. The action and the classifier take fewer steps, which are timed. All else is at its full size.
"""

import json
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
from real_configs import write_outline
from safetensors.torch import save_file

import glyphsafe
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.mini.encoders import SMOL
from glyphsafe.adapters.bases.pretrained import INDEX, WEIGHTS
from glyphsafe.core.files import write_bytes, write_json
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.config.recipe import load_recipe
from glyphsafe.training.methods.gate import METHOD, pipeline_host, states
from glyphsafe.training.methods.gate.classifier import WordTrainer
from glyphsafe.training.methods.gate.plan import plan_gate

# Qwen3's template, which unlike SmolLM2's adds no system message.
CHAT = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
BRIEF = {"steps": 4, "classifier_steps": 300, "action_prompts": 16}


def random_weights(model: Any, keys: list[str]) -> dict[str, torch.Tensor]:
    shapes = {key: weight.shape for key, weight in model.state_dict().items()}
    return {
        key: (
            torch.randn(shape) / shape[-1] ** 0.5 if len(shape := shapes[key]) > 1 else torch.ones(shape)
        ).bfloat16()
        for key in keys
    }


def write_base(folder: Path) -> None:
    """Write the whole text encoder, but only the denoiser's shard that holds its text blocks."""
    import diffusers
    import transformers

    base = find_base(write_outline("z-image", folder))
    assert base.family.text_blocks
    encoder, needed = base.components["text_encoder"], base.family.text_blocks.modules
    parts = {
        ("text_encoder", "model.safetensors"): {
            key: ".".join(key.split(".")[:2]) for key in encoder.state_dict()
        },
        ("transformer", WEIGHTS): {
            key: "text" if key.startswith(needed) else "absent" for key in base.denoiser.state_dict()
        },
    }
    for (name, file), shards in parts.items():
        for shard in set(shards.values()) - {"absent"}:
            keys = [key for key in shards if shards[key] == shard]
            save_file(random_weights(base.components[name], keys), folder / name / f"{shard}.safetensors")
        files = {key: f"{shard}.safetensors" for key, shard in shards.items()}
        write_json(folder / name / f"{file}.index.json", {"metadata": {}, "weight_map": files})
    transformers.AutoTokenizer.from_pretrained(SMOL.fetch(), chat_template=CHAT).save_pretrained(
        folder / "tokenizer"
    )
    diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).save_pretrained(folder / "scheduler")
    more = {
        "tokenizer": ["transformers", "GPT2Tokenizer"],
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    }
    write_json(folder / INDEX, json.loads((folder / INDEX).read_text()) | more)


def measure(out: Path, chunks: int) -> None:
    seconds, read, record = Counter[str](), dict[bool, list[Any]](), states.Recorder._chunk

    full = load_recipe(find_base(out / "base"), method=METHOD).settings
    calls, every = count(), -(-full.most_prompts // (chunks * states.CHUNK))

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start, result = time.perf_counter(), function(*arguments)
            seconds[name] += time.perf_counter() - start
            return result

        return run

    def a_few(recorder: Any, number: int) -> Any:
        prompts, whole = (
            recorder.prompts[number * states.CHUNK :][: states.CHUNK],
            recorder.purpose != "training",
        )
        done = read.setdefault(whole, [])
        if not done or (not whole and next(calls) % every == every // 2):
            done.append(timed("reading" if done else "first", record)(recorder, number))
        found = done[len(prompts[0].text) % len(done)]
        kept = found["prompts"] < len(prompts)
        return {name: each[kept] for name, each in found.items()}

    write_bytes(recipe := out / "brief.toml", "\n".join(f"gate.{k} = {v}" for k, v in BRIEF.items()).encode())
    host, start = pipeline_host.TextBlockHost, time.perf_counter()
    shutil.rmtree(out / "cache", ignore_errors=True)
    with (
        mock.patch.object(states.Recorder, "_chunk", a_few),
        mock.patch.object(host, "train", timed("steps", host.train)),
        mock.patch.object(WordTrainer, "train", timed("classifier_steps", WordTrainer.train)),
    ):
        glyphsafe.train(out / "base", out / "adapter", recipe=recipe, cache=out / "cache", device="cpu")
    total = time.perf_counter() - start
    thousand = 1000 * seconds["reading"] / ((len(read[False]) - 1) * states.CHUNK)
    plan = plan_gate(load_words(None), full, 0, shares_openings=True)
    # Other prompts are longer than the timed ones, so each is counted by its length.
    groups = (each for each in vars(plan).values() if isinstance(each, list) and each is not plan.action)
    lengths = (
        len(p.text) if p.new_scene else p.lettering[1] - p.lettering[0] for group in groups for p in group
    )
    timed_length = sum(len(p.text) if p.new_scene else p.lettering[1] - p.lettering[0] for p in plan.listed)
    prompts = len(plan.listed) * sum(lengths) / timed_length + full.action_prompts
    steps = sum(seconds[name] * getattr(full, name) / BRIEF[name] for name in ("steps", "classifier_steps"))
    click.echo(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
    click.echo(f"Threads: {torch.get_num_threads()}. A thousand prompts take {thousand / 60:.1f} minutes.")
    click.echo(f"This run: {total:.0f} s, of which { {name: round(each) for name, each in seconds.items()} }")
    click.echo(f"Estimate for the whole: {(thousand * prompts / 1000 + steps + total) / 3600:.1f} hours")


@click.command()
@click.option("--out", type=Path, required=True, help="A new folder, with room for 13 GB.")
@click.option(
    "--chunks", type=click.IntRange(1), default=3, help=f"Read so many times {states.CHUNK} prompts."
)
@click.option("--write", is_flag=True, hidden=True)
def main(out: Path, chunks: int, write: bool) -> None:
    if write:
        write_base(out / "base")
        return
    if not (out / "base" / "scheduler").exists():  # in a process of its own, whose memory does not count
        subprocess.run([sys.executable, __file__, "--out", out, "--write"], check=True)
    measure(out, chunks)


if __name__ == "__main__":
    main()
