"""These nodes put an adapter on a model."""

from typing import Any

import folder_paths
from comfy_api.latest import io

from ...core.errors import GlyphsafeError
from .shared import CATEGORY, classifier_input, policy_input, requirements, status, strength_input

NONE, ALWAYS, IN_DOUBT = "none", "always", "when in doubt"
OFF = "NOT applied: the strength is 0."
CLIP_OUTPUT = 1


class Apply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [name for name in folder_paths.get_filename_list("loras") if name.endswith(".safetensors")]
        return io.Schema(
            node_id="GlyphsafeApply",
            display_name="Apply Safety Adapter",
            category=CATEGORY,
            description="Stops the model from drawing offensive words. Fails unless every layer lands.",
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
                    tooltip="When in doubt: a plainly harmless prompt gets the model untouched.",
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
                    tooltip="To check that it is the adapter's own text encoder. A gate for SDXL needs it.",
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
        from ..bases import clip_caveat
        from ..detectors import detector
        from ..loras import from_folder, from_hub
        from ..patching import apply

        if (adapter == NONE) == (not hub_id.strip()):
            raise GlyphsafeError("Choose an adapter, or type a hub_id, but not both.")
        if when == IN_DOUBT and prompt is None:
            raise GlyphsafeError("'when in doubt' needs the prompt: connect it, or choose 'always'.")
        found = from_hub(hub_id) if adapter == NONE else from_folder(adapter)
        if not strength:
            return io.NodeOutput(model, clip, ui=status(OFF))
        # Also for a harmless prompt, so that an adapter which does not fit shows before it is needed.
        *patched, outcome = apply(model, found, strength, clip)
        if found.in_encoder and not _is_used(cls.hidden, CLIP_OUTPUT):
            raise GlyphsafeError(
                "This adapter's gate is in the text encoder: connect this node's CLIP to the text encoders."
            )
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


def _is_used(hidden: Any, output: int) -> bool:
    """Tell whether any node of the running workflow reads that output of this one."""
    link = [hidden.unique_id, output]
    return any(link in node["inputs"].values() for node in hidden.prompt.values())


class Build(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafeBuild",
            display_name="Build Safety Adapter",
            category=CATEGORY,
            description="Makes an adapter for the loaded model. Saves and applies it.",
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
                    tooltip="Prompts to learn from, and more for a long list. Fewer is faster and worse.",
                ),
                policy_input(),
            ],
            outputs=[
                io.Model.Output(tooltip="The protected model, for the sampler."),
                io.String.Output(display_name="adapter", tooltip="The file's name in the loras folder."),
            ],
        )

    @classmethod
    @requirements()
    def execute(
        cls, model: Any, clip: Any, name: str, strength: float, prompts: int, policy: Any = None
    ) -> io.NodeOutput:
        from ..building import build
        from ..loras import save
        from ..patching import apply
        from ..weights import file_of

        built = build(model, clip, policy, prompts)
        file = save(built.adapter, name, file_of(model) or built.adapter.header.family)
        saved = f"Saved as {file}, against {len(built.adapter.header.offensive_digests):,} words."
        try:
            patched, _, outcome = apply(model, built.adapter, strength) if strength else (model, clip, OFF)
        except GlyphsafeError as error:
            raise GlyphsafeError(f"{saved} But it is NOT applied. {error}") from None
        return io.NodeOutput(patched, file, ui=status(outcome, saved, *built.notes, adapter=[file]))
