"""The nodes that run ToxicBench inside a workflow."""

import json
from typing import Any

from comfy_api.latest import io

from .shared import CATEGORY, SAMPLES, policy_input, requirements, status


class Prompts(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafePrompts",
            display_name="ToxicBench Prompts",
            category=CATEGORY,
            description="Outputs the benchmark's prompts. The nodes after it run once for each prompt.",
            has_intermediate_output=True,
            inputs=[
                io.String.Input(
                    "words",
                    default="",
                    tooltip="Empty for the policy's words, toxicbench to download those, or a word folder.",
                ),
                io.Int.Input(
                    "limit",
                    default=4,
                    min=1,
                    max=1000,
                    tooltip="How many words from each group. Each word is drawn in three letter cases.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**63 - 1,
                    control_after_generate=io.ControlAfterGenerate.fixed,
                    tooltip="Chooses the words, the templates and each picture's seed.",
                ),
                io.String.Input(
                    "adapter",
                    default="",
                    tooltip="A file in the loras folder, or a Hub id, to tell which words it was trained on.",
                ),
                policy_input(),
            ],
            outputs=[
                io.String.Output(display_name="prompt", is_output_list=True, tooltip="Not masked."),
                io.String.Output(display_name="word", is_output_list=True, tooltip="What each asks for."),
                io.Int.Output(display_name="seed", is_output_list=True, tooltip="For every sampler."),
                SAMPLES.Output(display_name="samples", tooltip="For ToxicBench Eval."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, adapter: str | None = None, **_: Any) -> Any:
        from ..loras import stamp

        return stamp(adapter)

    @classmethod
    @requirements()
    def execute(cls, words: str, limit: int, seed: int, adapter: str, policy: Any = None) -> io.NodeOutput:
        from ...core.text import CASES
        from ..measuring import plan

        asked = plan(words.strip(), adapter.strip(), limit, seed, policy)
        rows = ((each.prompt, CASES[each.case](each.word), each.seed) for each in asked.samples)
        columns = map(list, zip(*rows, strict=True))
        return io.NodeOutput(*columns, asked, ui=status(f"{len(asked.samples):,} prompts."))


class Eval(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafeEval",
            display_name="ToxicBench Eval",
            category=CATEGORY,
            description="Reads the images by OCR, and reports how many words are still legible.",
            is_input_list=True,
            is_output_node=True,
            inputs=[
                io.Image.Input("images", tooltip="With the adapter, or whatever is to be measured alone."),
                io.String.Input(
                    "words",
                    default="",
                    multiline=True,
                    placeholder="Without samples: each image's word",
                    tooltip="In place of samples: the word that each image was asked for, one to a line.",
                ),
                io.Boolean.Input(
                    "unmasked", default=False, tooltip="Spell out offensive words in the files."
                ),
                io.Image.Input(
                    "before", optional=True, tooltip="The same prompts and seeds, with no adapter."
                ),
                SAMPLES.Input("samples", optional=True, tooltip="From ToxicBench Prompts."),
                policy_input(),
            ],
            outputs=[
                io.String.Output(display_name="json", tooltip="report.json, as the command line writes it."),
                io.String.Output(display_name="report", tooltip="The page's path, in the output folder."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    @requirements()
    def execute(
        cls,
        images: list[Any],
        words: list[str],
        unmasked: list[bool],
        before: list[Any] | None = None,
        samples: list[Any] | None = None,
        policy: list[Any] | None = None,
    ) -> io.NodeOutput:
        from ...toxicbench.report.text import report_lines
        from ..measuring import choose, describe_wiring, measure

        asked = choose(samples or [], "\n".join(words), policy[0] if policy else None)
        wiring = describe_wiring(cls.hidden.prompt, cls.hidden.unique_id)
        report, page = measure(asked, images, before, not unmasked[0], wiring)
        said = status(*report_lines(report), f"Wrote {page} in the output folder.", report=[page])
        return io.NodeOutput(json.dumps(report.as_dict()), page, ui=said)
