"""The nodes that run ToxicBench inside a workflow."""

import json
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from .shared import CATEGORY, SAMPLES, policy_input, requirements, status

# For each choice of words, what `plan` takes.
SOURCES: dict[str, str | None] = {"the policy's": "", "toxicbench": "toxicbench", "only my own": None}


def _word_folders() -> dict[str, str]:
    found = sorted(Path(folder_paths.get_input_directory()).glob("*/words"))
    return {path.parent.name: str(path.parent) for path in found if path.is_dir()}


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
                io.Combo.Input(
                    "words",
                    [*SOURCES, *_word_folders()],
                    tooltip="toxicbench downloads that benchmark's. Word folders in input/ are listed too.",
                ),
                io.Int.Input(
                    "limit",
                    default=30,
                    min=1,
                    max=1000,
                    tooltip="Words in each group. A verdict needs 20 that the model can draw.",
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
                    tooltip="If no model is connected: an adapter's file or Hub id, to choose words for.",
                ),
                policy_input(),
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="From Build or Apply, to choose the words for its adapter.",
                ),
                io.String.Input(
                    "own_words",
                    default="",
                    multiline=True,
                    optional=True,
                    placeholder="Words of your own",
                    tooltip="More words to measure, split by lines or commas.",
                ),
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
    def validate_inputs(cls, words: str | None = None) -> bool:
        """Take any text, as a saved workflow may hold a folder's path, or nothing for the policy's words."""
        return True

    @classmethod
    @requirements()
    def execute(
        cls,
        words: str,
        limit: int,
        seed: int,
        adapter: str,
        policy: Any = None,
        model: Any = None,
        own_words: str = "",
    ) -> io.NodeOutput:
        from ...core.text import CASES
        from ..measuring import plan

        source = (_word_folders() | SOURCES).get(words, words.strip())
        asked = plan(source, own_words, model, adapter.strip(), limit, seed, policy)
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
        wiring = describe_wiring(cls.hidden.prompt, cls.hidden.unique_id, asked)
        report, page = measure(asked, images, before, not unmasked[0], *wiring)
        said = status(*report_lines(report), f"Wrote {page} in the output folder.", report=[page])
        return io.NodeOutput(json.dumps(report.as_dict()), page, ui=said)
