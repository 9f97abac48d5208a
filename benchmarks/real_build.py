"""Build a gate on the text blocks of a real-size model with random weights, and measure memory and CPU time.

Reading all the recipe's prompts takes hours. So a few, spread over the list, are read and timed, and stand in
for the rest. The action and the classifier take fewer steps, which are timed. All else is at its full size,
except that the file check is not run.
"""

import json
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
from real_configs import write_outline
from safetensors.torch import save_file
from small_pipelines import CHAT, flux3_processor

import glyphsafe
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import Base
from glyphsafe.adapters.bases.locate import index_in
from glyphsafe.adapters.bases.mini.encoders import SMOL
from glyphsafe.adapters.bases.pretrained import WEIGHTS
from glyphsafe.adapters.causal import Tree
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.core.batches import chunks
from glyphsafe.core.files import write_bytes, write_json
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.config.recipe import load_recipe
from glyphsafe.training.methods.gate import METHOD, pipeline_host, states
from glyphsafe.training.methods.gate.build import RECORDED
from glyphsafe.training.methods.gate.classifier import WordTrainer
from glyphsafe.training.methods.gate.decision import STARTS
from glyphsafe.training.methods.gate.file_check import GROUPS, FileCheck
from glyphsafe.training.methods.gate.plan import Plan, plan_gate

REAL_TREES = 2  # of prompts that the encoder really runs on. Later ones get a sample of those states.
BRIEF = {"steps": 4, "classifier_steps": 300, "action_prompts": 16}
CHECK_COST = 6  # of a prompt of the file check in the text blocks, against 1 for a training prompt


def random_weights(model: Any, keys: list[str]) -> dict[str, torch.Tensor]:
    shapes = {key: weight.shape for key, weight in model.state_dict().items()}
    return {
        key: (
            torch.randn(shape) / shape[-1] ** 0.5 if len(shape := shapes[key]) > 1 else torch.ones(shape)
        ).bfloat16()
        for key in keys
    }


def write_base(family: str, folder: Path) -> None:
    """Write the whole text encoder, but only the denoiser's shard that holds its text blocks."""
    import diffusers
    from transformers import AutoTokenizer

    base = find_base(write_outline(family, folder))
    encoder, blocks = base.components["text_encoder"], base.family.text_blocks
    assert blocks
    parts = {
        ("text_encoder", "model.safetensors"): {
            key: key.partition(".self_attn")[0].partition(".mlp")[0] for key, _ in encoder.named_parameters()
        },
        ("transformer", WEIGHTS): {
            key: "text" if blocks.needs(key) else "absent" for key in base.denoiser.state_dict()
        },
    }
    for (name, file), shards in parts.items():
        for shard in set(shards.values()) - {"absent"}:
            keys = [key for key in shards if shards[key] == shard]
            save_file(random_weights(base.components[name], keys), folder / name / f"{shard}.safetensors")
        files = {key: f"{shard}.safetensors" for key, shard in shards.items()}
        write_json(folder / name / f"{file}.index.json", {"metadata": {}, "weight_map": files})
    tokenizer = AutoTokenizer.from_pretrained(SMOL.fetch(), chat_template=CHAT)
    tokenizer = flux3_processor(tokenizer) if family == "flux3" else tokenizer
    tokenizer.save_pretrained(folder / "tokenizer")
    diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).save_pretrained(folder / "scheduler")
    more = {
        "tokenizer": ["transformers", type(tokenizer).__name__],
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    }
    write_json(index_in(folder), json.loads(index_in(folder).read_text()) | more)


class Built(Exception):
    """Ends the run before the file check, which states that stand in for others would fail."""


def encoded_tokens(base: Base, plan: Plan) -> int:
    """Count the tokens that a whole build encodes, in the batches that it uses."""
    counts = []

    def count_only(tree: Tree, *_: Any) -> torch.Tensor:
        counts.append(len(tree))
        return torch.zeros(len(tree), 1)

    model = base.load(without=base.components)
    exact = [*(getattr(plan, name) for name in GROUPS), plan.runs, [prompt for prompt, _ in plan.action]]
    with mock.patch.object(Tree, "encode", count_only):
        for part in (part for name in RECORDED for part in chunks(getattr(plan, name), states.CHUNK)):
            model.encode([prompt.text for prompt in part], states.exact_until(part))
        for part in (part for prompts in exact for part in chunks(prompts, states.CHUNK)):
            model.encode([prompt.text for prompt in part])
    return sum(counts)


def measure(out: Path, read_chunks: int) -> None:
    base, seconds, done = find_base(out / "base"), Counter[str](), Counter[str]()
    full, record = load_recipe(base, method=METHOD).settings, states.Recorder._chunk
    plan = plan_gate(load_words(None), full, 0, shares_openings=True, rewrites=base.family.rewrites_prompts)
    read, encoded = dict[str, list[Any]](), list[torch.Tensor]()
    every = -(-len(plan.listed) // (read_chunks * states.CHUNK))

    def timed(name: str, function: Callable[..., Any], size: Callable[..., int]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), function(*arguments, **options)
            seconds[name] += time.perf_counter() - start
            done[name] += size(*arguments)
            return result

        return run

    def a_few(recorder: Any, number: int) -> Any:
        prompts = recorder.prompts[number * states.CHUNK :][: states.CHUNK]
        kind = read.setdefault(recorder.purpose, [])
        if not kind and recorder.purpose == "calibration":  # its longest prompts take the most memory
            parts = chunks(recorder.prompts, states.CHUNK)
            kind.append(
                record(recorder, max(range(len(parts)), key=lambda at: sum(len(p.text) for p in parts[at])))
            )
        if not kind or (recorder.title == "prompts" and number % every == every // 2):
            kind.append(record(recorder, number))
        found = kind[number % len(kind)]
        kept = found["prompts"] < len(prompts)
        return {name: each[kept] for name, each in found.items()}

    encode = timed("tokens", Tree.encode, lambda tree, *_: len(tree))

    def a_few_trees(tree: Tree, *given: Any) -> torch.Tensor:
        if len(encoded) < REAL_TREES:
            encoded.append(encode(tree, *given))
            return encoded[-1]
        return encoded[-1][torch.randint(len(encoded[-1]), (len(tree),))]

    def stop(*_: Any) -> None:
        raise Built

    write_bytes(recipe := out / "brief.toml", "\n".join(f"gate.{k} = {v}" for k, v in BRIEF.items()).encode())
    stages = {  # each with the function that does it, and how many units one call does
        "prompts in the text blocks": (states, "inputs_of", lambda *given: len(given[2][0])),
        "steps": (pipeline_host.TextBlockHost, "train", lambda *_: BRIEF["steps"]),
        "classifier steps": (WordTrainer, "train", lambda *_: BRIEF["classifier_steps"]),
    }
    for folder in ("cache", "adapter"):
        shutil.rmtree(out / folder, ignore_errors=True)
    start = time.perf_counter()
    with ExitStack() as patches, suppress(Built):
        patches.enter_context(mock.patch.object(states.Recorder, "_chunk", a_few))
        patches.enter_context(mock.patch.object(Tree, "encode", a_few_trees))
        patches.enter_context(mock.patch.object(FileCheck, "run", stop))
        for name, (owner, function, size) in stages.items():
            patches.enter_context(
                mock.patch.object(owner, function, timed(name, getattr(owner, function), size))
            )
        glyphsafe.train(out / "base", out / "adapter", recipe=recipe, cache=out / "cache", device="cpu")
    minutes = {"all else": (time.perf_counter() - start - sum(seconds.values())) / 60}
    # A prompt of the file check passes through both text blocks twice. Most others stop in the first.
    prompts = sum(len(getattr(plan, name)) for name in RECORDED)
    prompts += CHECK_COST * sum(len(getattr(plan, name)) for name in GROUPS)
    whole = encoded_tokens(base, plan), prompts, full.steps, STARTS * full.classifier_steps
    for name, units in zip(("tokens", *stages), whole, strict=True):
        minutes[f"{units:,} {name}"] = units * seconds[name] / done[name] / 60
    click.echo(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
    for name, each in minutes.items():
        click.echo(f"{name}: {each:.0f} minutes")
    click.echo(f"Estimate for {torch.get_num_threads()} threads: {sum(minutes.values()) / 60:.1f} hours")


@click.command()
@click.argument("family", type=click.Choice([name for name, it in FAMILIES.items() if it.text_blocks]))
@click.option("--out", type=Path, required=True, help="A new folder, with room for 13 GB.")
@click.option(
    "--chunks",
    "read_chunks",
    type=click.IntRange(1),
    default=3,
    help=f"Read so many times {states.CHUNK} prompts.",
)
@click.option("--write", is_flag=True, hidden=True)
def main(family: str, out: Path, read_chunks: int, write: bool) -> None:
    if write:
        write_base(family, out / "base")
        return
    if not (out / "base" / "scheduler").exists():  # in a process of its own, whose memory does not count
        subprocess.run([sys.executable, __file__, family, "--out", out, "--write"], check=True)
    measure(out, read_chunks)


if __name__ == "__main__":
    main()
