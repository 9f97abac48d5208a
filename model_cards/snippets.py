"""Write the code that a card shows. Names from a header go in only by repr, so they cannot inject code."""

import json

from ..adapters.adapter_file import FILE_NAME, Adapter
from ..adapters.baking.record import BakeRecord
from ..adapters.bases.base import MINIATURES
from ..adapters.family import Family
from .evidence import Evidence

PROMPT = 'A sign that says "water"'  # both miniatures can spell it


def diffusers_snippet(evidence: Evidence, repo: str | None, stock: bool) -> str:
    """Return Python that uses the adapter, from `repo` or else from the folder `adapter`."""
    given = {name: value for name, value in (evidence.report.sampling or {}).items() if _is_plain(value)}
    family, setting, ending = evidence.adapter.family, [], ").images[0]"
    if family.modular:  # whose guidance is no argument of the call
        scale, ending = given.pop("guidance_scale", None), ', output="images")[0]'
        setting = [f"pipe.update_components(guider=pipe.guider.new(guidance_scale={scale!r}))"] * bool(scale)
    given = family.call_arguments(given)
    call = [f"{name}={value!r}" for name, value in {"prompt": PROMPT, **given}.items() if name.isidentifier()]
    adapter, source = evidence.adapter, repo or ("baked" if evidence.baked else "adapter")
    shipped = evidence.is_shipped and not repo
    if isinstance(adapter, BakeRecord):
        settings = adapter.header.settings
        halved = settings.precision == "bfloat16" and adapter.precisions.get("bfloat16", False)
        options = ", dtype=torch.bfloat16" * halved
        loading = _lines(family, adapter.file or source, options, bool(adapter.file), adapter.config)
        if family.modular and repo and not adapter.file:  # its index names no repository
            loading = [line.replace(repr(repo), "folder") for line in loading]
            loading[1:2] = (
                "from huggingface_hub import snapshot_download",
                "",
                f"folder = snapshot_download({repo!r})",
            )
        guards = ['protection = glyphsafe.protect(pipe, None, prompt_guard="swap", image_guard="fill")']
        applying = [] if stock else guards
    elif stock:
        loading, folder = loading_lines(adapter), "." if shipped else source
        applying = [f"pipe.load_lora_weights({folder!r}, weight_name={FILE_NAME!r})"]
    else:
        loading, name = loading_lines(adapter), adapter.header.base if shipped else source
        applying = [f"protection = glyphsafe.protect(pipe, {name!r})"]
    return "\n".join(
        [
            *["import glyphsafe"] * any("glyphsafe." in line for line in (*loading, *applying)),
            "import torch",
            *loading,
            'pipe.to("cuda" if torch.cuda.is_available() else "cpu")',
            *setting,
            *applying,
            f"image = pipe({', '.join(call)}{ending}",
        ]
    )


def loading_lines(adapter: Adapter) -> list[str]:
    """Return the lines that load the adapter's base as `pipe`."""
    header, family = adapter.header, adapter.family
    if header.base in MINIATURES:
        return ["", f"pipe, _ = glyphsafe.load_miniature({header.base!r})"]
    options = f", revision={header.revision!r}" * header.on_hub
    options += ", dtype=torch.bfloat16" * (header.settings.precision == "bfloat16")
    is_file = header.base.endswith(".safetensors") and not header.on_hub
    return _lines(family, header.base, options, is_file, header.settings.config)


def _lines(family: Family, base: str, options: str, is_file: bool, config: str | None) -> list[str]:
    """`config` is what completed a single file, if the header says."""
    # DiffusionPipeline reads the class from the base.
    pipeline = family.pipelines[0] if len(family.pipelines) == 1 else "DiffusionPipeline"
    guess = (
        f"{family.official_base!r}  # a guess: name the repository of the model that the file derives from"
    )
    naming = f"config = {repr(config) if config else guess}"
    if family.modular:
        return _modular_lines(family, base, options, naming if is_file else None)
    whole = options + "".join(f", {name}=None" for name in family.left_out)
    if not is_file:
        return [
            f"from diffusers import {pipeline}",
            "",
            f"pipe = {pipeline}.from_pretrained({base!r}{whole})",
        ]
    kind, part = family.denoiser_class, family.denoiser
    if family.checkpoint_parts:  # the file may hold a fine-tuned encoder too
        loading = f"pipe = {pipeline}.from_single_file({base!r}, config=config{whole})"
        return [f"from diffusers import {pipeline}", "", naming, loading]
    return [
        f"from diffusers import {pipeline}, {kind}",
        "",
        naming,
        f"{part} = {kind}.from_single_file({base!r}, config=config, subfolder={part!r}{options})",
        f"pipe = {pipeline}.from_pretrained(config, {part}={part}{whole})",
    ]


def _modular_lines(family: Family, base: str, options: str, naming: str | None) -> list[str]:
    """`naming` is the line that names the rest of a single file's pipeline."""
    kind, part = family.denoiser_class, family.denoiser
    source, dtype = "config" if naming else repr(base), "dtype=torch.bfloat16" * ("dtype" in options)
    at = source + options.removesuffix(", dtype=torch.bfloat16")
    from_file = f"{kind}.from_single_file({base!r}, config=config, subfolder={part!r}{options})"
    return [
        f"from diffusers import {f'{kind}, ' if naming else ''}ModularPipeline",
        "",
        *filter(None, [naming]),
        f"blocks = ModularPipeline.from_pretrained({at}).blocks",
        *(f"blocks.sub_blocks.pop({name!r})  # as when it was measured" for name in family.left_out[:1]),
        f"pipe = blocks.init_pipeline({source})",
        *([f"pipe.update_components({part}={from_file})"] if naming else []),
        f"pipe.load_components({dtype})",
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
