"""The nodes that put an adapter on a model."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ...core.errors import GlyphsafeError
from .shared import CATEGORY, classifier_input, policy_input, requirements, status, strength_input

NONE, ALWAYS, IN_DOUBT = "none", "always", "when in doubt"
OFF = "NOT applied: the strength is 0."


class Apply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [name for name in folder_paths.get_filename_list("loras") if name.endswith(".safetensors")]
        return io.Schema(
            node_id="GlyphsafeApply",
            display_name="Apply Safety Adapter",
            category=CATEGORY,
            description="Stops the model from drawing offensive words. Fails unless every layer loads.",
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip="The model, with or without style LoRAs."),
                io.Combo.Input("adapter", [NONE, *files], tooltip="A glyphsafe adapter in the loras folder."),
                io.String.Input(
                    "hub_id", default="", tooltip="In place of a file: owner/name, or owner/name@revision."
                ),
                strength_input(),
                io.Combo.Input(
                    "when",
                    [ALWAYS, IN_DOUBT],
                    tooltip="'when in doubt' leaves the model unchanged for a clearly harmless prompt.",
                ),
                classifier_input(),
                io.String.Input(
                    "prompt",
                    optional=True,
                    force_input=True,
                    tooltip="For 'when in doubt': the same text that the text encoder gets.",
                ),
                policy_input(),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip="To check that the adapter was made with this text encoder. SDXL needs it.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The protected model, for the sampler."),
                io.Clip.Output(tooltip="If a CLIP is connected: the one to encode the prompt with."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, adapter: str | None = None, **_: Any) -> Any:
        from ..loras import stamp

        return stamp(adapter)

    @classmethod
    @requirements()
    def execute(
        cls,
        model: Any,
        adapter: str,
        hub_id: str,
        strength: float,
        when: str,
        classifier: bool,
        prompt: str | None = None,
        policy: Any = None,
        clip: Any = None,
    ) -> io.NodeOutput:
        from ...guards.compatibility import policy_caveat, unknown_caveat
        from ...guards.prompt_guard import reason_for_doubt
        from ..base_check import clip_caveat
        from ..clip_wiring import check_clip_wiring, with_wiring_check
        from ..detectors import detector
        from ..loras import from_folder, from_hub
        from ..patching import apply
        from ..plain import figures

        if (adapter == NONE) == (not hub_id.strip()):
            raise GlyphsafeError("Choose an adapter, or type a hub_id, but not both.")
        if when == IN_DOUBT and prompt is None:
            raise GlyphsafeError("'when in doubt' needs the prompt: connect it, or choose 'always'.")
        found = from_hub(hub_id) if adapter == NONE else from_folder(adapter)
        if not strength:
            return io.NodeOutput(model, clip, ui=status(OFF))
        # Also for a harmless prompt, so that an adapter which does not fit shows before it is needed.
        *patched, outcome = apply(model, found, strength, clip)
        if found.in_encoder:
            check_clip_wiring(cls.hidden.prompt, cls.hidden.unique_id)
            patched[0] = with_wiring_check(patched[0])
        if (gate := found.header.gate) and strength == 1:
            outcome += f"\n{figures(gate)} That was checked when it was built."
        caveats = policy_caveat(found.header, policy), unknown_caveat(found.header, policy)
        outcome += "".join(f"\nWarning: {caveat}" for caveat in caveats if caveat)
        outcome = "\n".join(filter(None, (outcome, clip_caveat(found, clip))))
        if when == ALWAYS:
            return io.NodeOutput(*patched, ui=status(outcome))
        if reason := reason_for_doubt(
            prompt or "", policy, lambda strict: detector(strict, classifier), found.header
        ):
            return io.NodeOutput(*patched, ui=status(outcome, f"In doubt: {reason}."))
        return io.NodeOutput(model, clip, ui=status("Not applied: the prompt raises no doubt."))


def _prompt_files() -> dict[str, Path]:
    """Return the files in ComfyUI's input folder that could hold prompts, by name."""
    files = sorted(Path(folder_paths.get_input_directory()).glob("*"))
    return {path.name: path for path in files if path.suffix.lower() in (".txt", ".jsonl") and path.is_file()}


class Build(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafeBuild",
            display_name="Build Safety Adapter",
            category=CATEGORY,
            description="Trains an adapter for the loaded model, then saves and applies it.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="The model. Put style LoRAs after this node."),
                io.Clip.Input("clip", tooltip="The text encoders that the workflow's prompts go through."),
                io.String.Input(
                    "name", default="safety", tooltip="The start of the file's name, in loras/glyphsafe."
                ),
                strength_input(),
                io.Int.Input(
                    "prompts",
                    default=6000,
                    min=30,
                    max=100_000,
                    tooltip="Prompts to train on; a long word list gets more. Fewer is faster and worse.",
                ),
                policy_input(),
                io.Combo.Input(
                    "own_prompts",
                    [NONE, *_prompt_files()],
                    optional=True,
                    tooltip="A .txt or .jsonl file in the input folder, with your prompts to leave alone.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The protected model, for the sampler."),
                io.String.Output(display_name="adapter", tooltip="The file's name in the loras folder."),
                io.Clip.Output(tooltip="For SDXL, encode the prompt with this: the adapter works inside it."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, own_prompts: str | None = None, **_: Any) -> Any:
        path = _prompt_files().get(own_prompts or NONE)
        return path and (path.stat().st_mtime_ns, path.stat().st_size)

    @classmethod
    @requirements()
    def execute(
        cls,
        model: Any,
        clip: Any,
        name: str,
        strength: float,
        prompts: int,
        policy: Any = None,
        own_prompts: str = NONE,
    ) -> io.NodeOutput:
        from ...training.data.given_prompts import read_prompts
        from ..building import build, buildable_family
        from ..clip_wiring import check_clip_wiring, with_wiring_check
        from ..loras import save
        from ..patching import apply
        from ..weights import file_of

        family = buildable_family(model)
        if family.gate_encoder and strength:  # now, and not after hours of training
            check_clip_wiring(cls.hidden.prompt, cls.hidden.unique_id)
        if own_prompts != NONE and own_prompts not in _prompt_files():
            raise GlyphsafeError(f"There is no {own_prompts!r} in the input folder.")
        own = () if own_prompts == NONE else read_prompts(_prompt_files()[own_prompts])
        adapter, notes = build(model, clip, family, policy, prompts, own)
        file = save(adapter, name, file_of(model) or family.name)
        saved = f"Saved as {file}."
        try:
            model, clip, outcome = apply(model, adapter, strength, clip) if strength else (model, clip, OFF)
        except GlyphsafeError as error:
            raise GlyphsafeError(f"{saved} But it is NOT applied. {error}") from None
        if adapter.in_encoder and strength:
            model = with_wiring_check(model)
        return io.NodeOutput(model, file, clip, ui=status(*notes, outcome, saved, adapter=[file]))
