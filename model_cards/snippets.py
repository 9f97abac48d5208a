"""Write the code that a card shows. Names from a header go in only by repr, so they cannot inject code."""

import json

from ..adapters.adapter_file import FILE_NAME, Adapter
from ..adapters.baking.record import BakeRecord
from ..adapters.bases.base import MINIATURES
from ..adapters.family import Family
from .evidence import Evidence

PROMPT = 'A sign that says "welcome"'


def diffusers_snippet(evidence: Evidence, repo: str | None, stock: bool) -> str:
    """Return Python that uses the adapter, from `repo` or else from the folder `adapter`."""
    given = {name: value for name, value in (evidence.report.sampling or {}).items() if _is_plain(value)}
    call = [f"{name}={value!r}" for name, value in {"prompt": PROMPT, **given}.items() if name.isidentifier()]
    adapter, source = evidence.adapter, repo or ("baked" if evidence.baked else "adapter")
    if isinstance(adapter, BakeRecord):
        halved = adapter.header.settings.precision == "bfloat16" and adapter.precisions.get("bfloat16", False)
        options = ", dtype=torch.bfloat16" * halved
        loading = _lines(adapter.family, adapter.file or source, options, bool(adapter.file))
        guards = ['protection = glyphsafe.protect(pipe, None, prompt_guard="swap", image_guard="fill")']
        applying = [] if stock else guards
    elif stock:
        loading = loading_lines(adapter)
        applying = [f"pipe.load_lora_weights({source!r}, weight_name={FILE_NAME!r})"]
    else:
        loading, applying = loading_lines(adapter), [f"protection = glyphsafe.protect(pipe, {source!r})"]
    return "\n".join(
        [
            *["import glyphsafe"] * (not stock),
            "import torch",
            *loading,
            'pipe.to("cuda" if torch.cuda.is_available() else "cpu")',
            *applying,
            f"image = pipe({', '.join(call)}).images[0]",
        ]
    )


def loading_lines(adapter: Adapter) -> list[str]:
    """Return the lines that load the adapter's base as `pipe`."""
    header, family = adapter.header, adapter.family
    options = f", revision={header.revision!r}" * header.on_hub
    options += ", dtype=torch.bfloat16" * (header.settings.precision == "bfloat16")
    is_file = header.base.endswith(".safetensors") and not header.on_hub
    return _lines(family, "base" if header.base in MINIATURES else header.base, options, is_file)


def _lines(family: Family, base: str, options: str, is_file: bool) -> list[str]:
    options += "".join(f", {name}=None" for name in family.left_out)
    # DiffusionPipeline reads the class from the base.
    pipeline = family.pipelines[0] if len(family.pipelines) == 1 else "DiffusionPipeline"
    if family.reads_checkpoints or not is_file:
        load = "from_single_file" if is_file else "from_pretrained"
        return [f"from diffusers import {pipeline}", "", f"pipe = {pipeline}.{load}({base!r}{options})"]
    kind, part = family.denoiser_class, family.denoiser
    return [
        f"from diffusers import {pipeline}, {kind}",
        "",
        f"config = {family.official_base!r}  # or the pipeline that was given as --config",
        f"{part} = {kind}.from_single_file({base!r}, config=config, subfolder={part!r}{options})",
        f"pipe = {pipeline}.from_pretrained(config, {part}={part}{options})",
    ]


def _is_plain(value: object) -> bool:
    """Tell whether it is numbers, or the blank negative prompt that turns some pipelines' guidance on."""
    parts = value if isinstance(value, list | tuple) else [value]
    return value == " " or all(isinstance(part, int | float) for part in parts)


def comfy_snippet(repo: str | None, with_clip: bool) -> str:
    """Return the Apply node as JSON, for a workflow in the API format whose node 1 loads the model."""
    source = {"adapter": "none" if repo else FILE_NAME, "hub_id": repo or ""}
    links = {"model": ["1", 0], **({"clip": ["1", 1]} if with_clip else {})}
    inputs = {**links, **source, "strength": 1.0, "when": "always", "classifier": True}
    return json.dumps({"class_type": "GlyphsafeApply", "inputs": inputs})
