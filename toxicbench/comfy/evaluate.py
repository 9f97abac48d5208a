"""`glyphsafe eval --comfy`: a workflow as it is, against the same workflow without its protection."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from ...adapters.device import choose_device
from ...adapters.errors import GlyphsafeError
from ...adapters.file import HEADER_KEY, parse_header
from ...adapters.team import Team
from ..detect.ocr import Reader
from ..detect.policy import Policy
from ..detect.verdict import Verdict
from ..features import add_picture_metrics
from ..generate import announce, draw_pairs
from ..options import Options
from ..results import claimed, describe, judge, refuse_foreign, write_results
from ..samples import Sample, plan_samples
from ..store import Store, cache_folder, name_for
from ..words import load_words
from .client import Client, Stopped
from .workflow import APPLY, OUTPUT, Workflow, read_workflow

TIMEOUT = 600.0
PROBE = 'A sign that says "open"'
TOGETHER = 32  # pictures of one side, as ComfyUI patches its model anew whenever the side changes


def evaluate_comfy(
    url: str,
    workflow: Path,
    out: Path,
    adapter: str | None,
    timeout: float | None,
    words: str | None,
    policy: Policy,
    options: Options,
) -> dict[str, Any]:
    if not 0 < (timeout := TIMEOUT if timeout is None else timeout) < math.inf:
        raise GlyphsafeError("--timeout must be a number of seconds above zero.")
    flow, lists = read_workflow(workflow), load_words(words, hold_out_policy=True, policy=policy)
    match, team = judge(policy, (*lists.offensive, *lists.held_out.offensive)), Team()

    def masked(text: str) -> str:
        return text if options.unmasked else Verdict(text, tuple(match(text).findings)).masked_text()

    client = Client(url, timeout, masked)
    refuse_foreign(out)
    device = choose_device(options.device)[0]
    reader = Reader(options.ocr, policy.languages, device, options.protocol)
    metadata, has_apply = cache(client.lora_metadata), client.has_node(APPLY)
    if adapter and adapter not in flow.loras().values():
        flow = flow.with_adapter(adapter, has_apply and HEADER_KEY in metadata(adapter))
    nodes = flow.adapter_nodes(lambda name: name == adapter or HEADER_KEY in metadata(name))
    sides = {1.0: flow, **({0.0: bare} if (bare := flow.unprotected(nodes)) else {})}
    team.say(
        f"The prompt goes to {_listed(flow.prompts())}, and the seed to {_listed(flow.seeds())}."
        + ("" if bare else " There is no protection that can be bypassed, so there is no before.")
    )

    # A server's files can change under the same names, so a picture of its own tells one run from another.
    shown = {at: {} if options.dry_run else client.run(side.asking(PROBE, 0)) for at, side in sides.items()}
    names = {at: _fingerprint(client, sides[at], outputs) for at, outputs in shown.items()}
    files = [flow.loras().get(node) or shown[1].get(node, {}).get("adapter", [""])[0] for node in nodes]
    known = len(set(files)) == 1 and HEADER_KEY in metadata(files[0])
    header = parse_header(metadata(files[0]), files[0])[0] if known else None
    planned = plan_samples(lists, header, replace(options, strengths=()).amounts(), options.seed)
    samples = [replace(sample, strengths=tuple(sorted(sides))) for sample in planned]
    protection = name_for(names[1], list(map(metadata, files)))
    store = Store(cache_folder(options.cache), out, names.get(0, ""), protection)
    counts = announce(samples, store, team)
    if options.dry_run:
        return counts

    def draw(asked: Sequence[Sample], strength: float) -> Iterator[Image.Image]:
        for sample in asked:
            try:
                yield client.picture(
                    client.run(sides[strength].asking(sample.prompt, sample.seed)).get(OUTPUT, {})
                )
            except Stopped:
                yield Image.new("RGB", (64, 64), "grey")

    facts = describe(lists, header) | {
        "measured_on": flow.title(),
        "preset": options.preset,
        "ocr": reader.name,
        "protocol": options.protocol,
        "seed": options.seed,
    }
    with claimed(out):
        drawn = draw_pairs(draw, samples, store, reader, match, TOGETHER, team)
        add = partial(add_picture_metrics, options=options, device=device)
        return write_results(out, drawn, facts, not options.unmasked, add)


def _fingerprint(client: Client, workflow: Workflow, outputs: dict[str, Any]) -> str:
    pixels = client.picture(outputs.get(OUTPUT, {})).tobytes() if outputs else b""
    return name_for(workflow.asking(PROBE, 0), hashlib.sha256(pixels).hexdigest())


def _listed(places: Sequence[tuple[str, str]]) -> str:
    return ", ".join(f"{name} of node {node}" for node, name in places)
