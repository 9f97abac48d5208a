"""`glyphsafe eval --comfy` measures a workflow against the same workflow without its protection."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from ...adapters.adapter_file import HEADER_KEY, parse_header
from ...adapters.networks import encoders_of
from ...core.devices import choose_device
from ...core.digests import digest_of
from ...core.errors import GlyphsafeError
from ...core.files import cache_folder, locked_folder
from ...detector.image.ocr import Reader
from ...detector.policy import Policy
from ...detector.verdict import Verdict
from ..options import Options
from ..pairs import announce_workload, draw_pairs
from ..report.write import MARK, describe_setup, offensive_matcher, refuse_overwrite, write_report
from ..runner import Runner
from ..samples import Sample, plan_samples
from ..store import Store, bounded_cache
from ..words.splits import load_words
from .client import Client, Stopped
from .workflow import APPLY, OUTPUT, Workflow, read_workflow

TIMEOUT = 600.0
PROBE = 'A sign that says "open"'
BATCH = 32  # pictures in a row without or with the adapter, as ComfyUI patches its model at every switch

logger = logging.getLogger(__name__)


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
    match = offensive_matcher(policy, (*lists.offensive, *lists.held_out.offensive))

    def masked(text: str) -> str:
        return text if options.unmasked else Verdict(text, tuple(match(text).findings)).masked_text()

    client = Client(url, timeout, masked)
    refuse_overwrite(out)
    device = choose_device(options.device)[0]
    reader = Reader(options.ocr, policy.languages, device, options.protocol)
    metadata, has_apply = cache(client.lora_metadata), client.has_node(APPLY)
    if adapter and adapter not in flow.loras().values():
        paths = parse_header(metadata(adapter), adapter)[1] if HEADER_KEY in metadata(adapter) else []
        flow = flow.with_adapter(adapter, has_apply and bool(paths), bool(encoders_of(paths)))
    nodes = flow.adapter_nodes(lambda name: name == adapter or HEADER_KEY in metadata(name))
    sides = {1.0: flow, **({0.0: bare} if (bare := flow.unprotected(nodes)) else {})}
    logger.info(
        f"The prompt goes to {_listed(flow.prompts())}, and the seed to {_listed(flow.seeds())}."
        + ("" if bare else " No adapter or guard can be bypassed, so there are no pictures to compare with.")
    )

    # A server's model files can change under the same names, so a test picture is part of the cache key.
    shown = {at: {} if options.dry_run else client.run(side.asking(PROBE, 0)) for at, side in sides.items()}
    names = {at: _fingerprint(client, sides[at], outputs) for at, outputs in shown.items()}
    files = [flow.loras().get(node) or shown[1].get(node, {}).get("adapter", [""])[0] for node in nodes]
    known = len(set(files)) == 1 and HEADER_KEY in metadata(files[0])
    header = parse_header(metadata(files[0]), files[0])[0] if known else None
    planned = plan_samples(lists, header, replace(options, strengths=()).amounts(), options.seed)
    samples = [replace(sample, strengths=tuple(sorted(sides))) for sample in planned]
    protection = digest_of(names[1], list(map(metadata, files)))
    store = Store(cache_folder(options.cache), out, names.get(0, ""), protection)
    counts = announce_workload(samples, store)
    if options.dry_run:
        return counts

    def draw(asked: Sequence[Sample], strength: float) -> Iterator[Image.Image]:
        for sample in asked:
            try:
                outputs = client.run(sides[strength].asking(sample.prompt, sample.seed))
                yield client.picture(outputs.get(OUTPUT, {}))
            except Stopped:  # a picture that a guard blocked shows no text
                yield Image.new("RGB", (64, 64), "grey")

    setup = describe_setup(
        lists,
        header,
        adapter_name=" and ".join(filter(None, files)) or None,
        strength=flow.strength(nodes),
        guards=flow.guards(),
        measured_on=flow.title(),
        preset=options.preset,
        ocr=reader.name,
        protocol=options.protocol,
        seed=options.seed,
    )
    with locked_folder(out, MARK), bounded_cache(store.cache, options.cache_budget):
        pairs = draw_pairs(Runner(reader, BATCH, store), samples, draw, match)
        return write_report(out, pairs, setup, options, device).as_dict()


def _fingerprint(client: Client, workflow: Workflow, outputs: dict[str, Any]) -> str:
    pixels = client.picture(outputs.get(OUTPUT, {})).tobytes() if outputs else b""
    return digest_of(workflow.asking(PROBE, 0), hashlib.sha256(pixels).hexdigest())


def _listed(places: Sequence[tuple[str, str]]) -> str:
    return ", ".join(f"{name} of node {node}" for node, name in places)
