"""The nodes that define a policy, and check prompts and images against it."""

import json
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from .shared import CATEGORY, POLICY, classifier_input, policy_input, requirements, status

if TYPE_CHECKING:
    from ...guards.image_guard import GuardedImage


class PolicyNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafePolicy",
            display_name="Safety Policy",
            category=CATEGORY,
            description="Which words count as offensive, for every other glyphsafe node.",
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input("level", ["standard", "strict"], tooltip="strict adds mild insults."),
                io.String.Input(
                    "languages",
                    default="en",
                    tooltip="For Build, such as: English, de. The guards check every language.",
                ),
                io.String.Input(
                    "block",
                    default="",
                    multiline=True,
                    placeholder="Words to block",
                    tooltip="More words or phrases to forbid, split by lines or commas.",
                ),
                io.String.Input(
                    "allow",
                    default="",
                    multiline=True,
                    placeholder="Words to allow",
                    tooltip="Words to let through, whatever else forbids them.",
                ),
                io.String.Input(
                    "exact",
                    default="",
                    optional=True,
                    tooltip="Words to forbid only as they are spelt, such as brands, split by commas.",
                ),
                io.String.Input(
                    "categories",
                    default="",
                    optional=True,
                    tooltip="Actions other than block, such as: profanity = allow, insult = review",
                ),
                io.Combo.Input(
                    "unchecked",
                    options=["block", "review"],
                    default="block",
                    optional=True,
                    tooltip="The action for text that cannot be read, or is in an unknown language.",
                ),
            ],
            outputs=[POLICY.Output(display_name="policy", tooltip="For the policy input of other nodes.")],
        )

    @classmethod
    @requirements()
    def execute(
        cls,
        level: str,
        languages: str,
        block: str,
        allow: str,
        exact: str = "",
        categories: str = "",
        unchecked: str = "block",
    ) -> io.NodeOutput:
        from pycld2 import LANGUAGES

        from ...core.word_lists import split_entries, typed_words
        from ...detector.policy import Policy
        from ..plain import understood

        by_name = {name.lower(): code for name, code in LANGUAGES} | {"hebrew": "he"}
        typed = [word.lower() for entry in typed_words(languages, "languages") for word in entry.split()]
        codes, names = [by_name.get(word, word) for word in typed], {b: a for a, b in by_name.items()}
        lists = {
            name: typed_words(text, name)
            for name, text in (("block", block), ("allow", allow), ("exact", exact))
        }
        rules = dict(entry.replace(":", "=").partition("=")[::2] for entry in split_entries(categories))
        policy = Policy(level, codes, **lists, categories=rules, unchecked=unchecked)
        said = understood(policy, [names[it].title() if it in names else it for it in policy.languages])
        return io.NodeOutput(policy, ui=status(*said))


class PromptGuard(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafePromptGuard",
            display_name="Prompt Guard",
            category=CATEGORY,
            description="Replaces or rejects offensive words in a prompt, even inside (weights) and {a|b}.",
            is_output_node=True,
            inputs=[
                io.String.Input(
                    "prompt", default="", multiline=True, dynamic_prompts=True, tooltip="The positive prompt."
                ),
                io.Combo.Input("action", ["swap", "reject"], tooltip="reject stops the workflow."),
                io.String.Input("replacement", default="smile", tooltip="What swap puts in a word's place."),
                classifier_input(),
                policy_input(),
            ],
            outputs=[
                io.String.Output(
                    display_name="prompt", tooltip="For the text encoder, with no blocked word left in it."
                ),
                io.Boolean.Output(
                    display_name="flagged", tooltip="Whether anything was swapped, or is for review."
                ),
                io.String.Output(display_name="json", tooltip="The verdict, with its words masked."),
            ],
        )

    @classmethod
    @requirements()
    def execute(
        cls, prompt: str, action: str, replacement: str, classifier: bool, policy: Any = None
    ) -> io.NodeOutput:
        from ...detector.verdict import in_brief
        from ...guards.prompt_guard import guard_prompt
        from ..detectors import detector

        safe, verdict = guard_prompt(
            prompt, detector(policy, classifier), replacement if action == "swap" else None
        )
        done = "Swapped" if verdict.action == "block" else "Passed on"
        said = f"{done}. It was {in_brief(verdict)}" if verdict.findings else "Nothing offensive was found."
        return io.NodeOutput(safe, bool(verdict.findings), json.dumps(verdict.as_json()), ui=status(said))


class TextGuard(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafeTextGuard",
            display_name="Text Guard",
            category=CATEGORY,
            description="Reads each image, and acts on offensive text. Clean images come out unchanged.",
            is_input_list=True,
            is_output_node=True,
            inputs=[
                io.Image.Input("images", tooltip="Any number, with 1, 3 or 4 channels."),
                io.Combo.Input(
                    "action",
                    ["pass", "blur", "fill", "stop"],
                    default="fill",
                    tooltip="pass only reports. blur and fill cover the words. stop ends the whole job.",
                ),
                classifier_input(),
                policy_input(),
            ],
            outputs=[
                io.Image.Output(
                    display_name="images", is_output_list=True, tooltip="The same shape, in the same order."
                ),
                io.Mask.Output(
                    display_name="mask", is_output_list=True, tooltip="1 over offensive text, for inpainting."
                ),
                io.Boolean.Output(
                    display_name="flagged", is_output_list=True, tooltip="True unless every image read clean."
                ),
                io.Int.Output(
                    display_name="count",
                    is_output_list=True,
                    tooltip="Images that were flagged, or could not be read.",
                ),
                io.String.Output(
                    display_name="json",
                    is_output_list=True,
                    tooltip="Each image's verdict, with its words masked.",
                ),
                io.String.Output(
                    display_name="action",
                    is_output_list=True,
                    tooltip="The policy's action for the worst image: allow, review or block.",
                ),
            ],
        )

    @classmethod
    @requirements()
    def execute(
        cls, images: list[Any], action: list[str], classifier: list[bool], policy: list[Any] | None = None
    ) -> io.NodeOutput:
        """Take a list of batches at once, so that one status covers them all. Each has its own outputs."""
        from ...guards.image_guard import guard_image
        from ..detectors import detector
        from ..previews import save_previews
        from ..progress import tracked

        given: list[list[Any]] = [images, action, classifier, policy or [None]]
        # As ComfyUI does for any node, a shorter list repeats its last value.
        calls = [
            [it[min(at, len(it) - 1)] for it in given] for at in range(max(map(len, given)) if images else 0)
        ]
        batches: list[list[GuardedImage]] = [[] for _ in calls]
        places = [(at, image) for at, call in enumerate(calls) for image in call[0]]
        for number, (at, image) in enumerate(tracked(places), 1):
            _, chosen, classifies, own = calls[at]
            batches[at].append(guard_image(image, detector(own, classifies).scan, chosen, number))
        caught = [result for batch in batches for result in batch if result.verdict.verdict != "clean"]
        said = f"{len(places) - len(caught)} of {len(places)} images read clean."
        rows = list(map(_outputs, batches))
        return io.NodeOutput(
            *([row[at] for row in rows] for at in range(len(cls.RETURN_TYPES))),
            ui=status(said, *(result.reason for result in caught), previews=save_previews(caught)),
        )


def _outputs(results: list["GuardedImage"]) -> tuple[Any, ...]:
    """Return Text Guard's outputs for one batch."""
    import torch

    from ...detector.policy import ACTIONS

    caught = sum(result.verdict.verdict != "clean" for result in results)
    # Here `action` is what the node did, so the policy's has another key.
    rows = [
        result.verdict.as_json() | {"action": result.action, "policy_action": result.verdict.action}
        for result in results
    ]
    return (
        torch.stack([result.image for result in results]),
        torch.stack([result.mask for result in results]),
        bool(caught),
        caught,
        json.dumps(rows),
        max((result.verdict.action for result in results), key=ACTIONS.index),
    )
