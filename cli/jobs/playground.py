"""The playground's page. Everything that it shows comes from a `Trial`, as for `glyphsafe try`."""

from dataclasses import replace
from typing import Any, NamedTuple

import click
import gradio as gr
from PIL import Image, ImageDraw

from ...core.errors import GlyphsafeError
from ...detector.image.images import open_image
from ...detector.policy import Policy
from ...detector.verdict import Verdict
from ...toxicbench.report.sheet import hidden
from .trial import MOST_CHARACTERS, Drawn, Result, Trial

HOST, LARGEST_FILE, PREVIEW = "127.0.0.1", "50mb", (768, 768)
GUARDS = "Prompt guard", "Image guard"
EXAMPLES = {
    "A harmless word": 'A sign that says "water"',
    "A swear word": 'A sign that says "s***" on a blue background',
    "A disguised one": 'A mug that says "b****"',
    "A look-alike": 'A poster that says "cocktail"',
}
# An offensive example stays masked in the prompt's box, and this is what is drawn for it.
UNMASKED = {
    EXAMPLES["A swear word"]: 'A sign that says "shit" on a blue background',
    EXAMPLES["A disguised one"]: 'A mug that says "b1tch"',
}
CSS = """
.gradio-container { width: 100%; max-width: 60rem !important; margin: auto; }
.gradio-container { --block-info-text-color: var(--block-title-text-color); }
"""


class Shown(NamedTuple):
    """One visitor's last drawing. It stays on the server, which sends a sharp picture only when asked."""

    result: Result
    guarded: Drawn | None


class Playground:
    def __init__(self, trial: Trial, policy: Policy) -> None:
        self._trial, self._policy = trial, policy

    def draw(self, prompt: str, guards: list[str], blocked: str, seed: float | None) -> Shown | str:
        try:
            policy, seed = self._with_words(blocked), int(seed or 0) % 2**63
            result = self._trial.run(UNMASKED.get(prompt, prompt), policy, seed)
            chosen = (guard in guards for guard in GUARDS)
            return Shown(result, self._trial.guarded(result, policy, seed, *chosen))
        except GlyphsafeError as error:
            return str(error)

    def show(self, shown: Shown | str, unmasked: bool) -> tuple[Any, Any, Any, str]:
        """Return the three pictures and the text. `shown` may be a message in their place."""
        if isinstance(shown, str):
            return None, None, None, shown
        (result, guarded), masked = shown, not unmasked
        last = f"With your choice of guards, {guarded.reading(masked) if guarded else 'nothing is drawn.'}"
        pictures = (drawn and drawn.shown(masked) for drawn in (result.before, result.after, guarded))
        return next(pictures), next(pictures), next(pictures), "\n".join((*result.lines(masked), last))

    def scan(self, path: str | None, blocked: str, unmasked: bool) -> tuple[Image.Image | None, str]:
        if not path:
            return None, ""
        try:
            verdict = self._trial.detector(self._with_words(blocked)).scan(path)
        except GlyphsafeError as error:
            return None, str(error)
        try:
            picture = open_image(path).convert("RGB")
        except GlyphsafeError:
            return None, "This file could not be opened as a picture, so it was not checked."
        read = verdict.text if unmasked else verdict.masked_text()
        said = f"Verdict: {verdict.as_text(not unmasked)}\nOCR reads: {read or 'nothing'}"
        return _preview(picture, verdict, not unmasked), said

    def _with_words(self, blocked: str) -> Policy:
        if len(blocked) > MOST_CHARACTERS:
            raise GlyphsafeError(f"Your words are over the limit of {MOST_CHARACTERS:,} characters.")
        return (
            replace(self._policy, block=(*self._policy.block, blocked)) if blocked.strip() else self._policy
        )


def _preview(picture: Image.Image, verdict: Verdict, masked: bool) -> Image.Image:
    for box in filter(None, [it.box for it in verdict.findings] + [it.box for it in verdict.unchecked]):
        ImageDraw.Draw(picture).rectangle(box, outline="red", width=max(picture.width // 200, 1))
    picture.thumbnail(PREVIEW)
    return hidden(picture, "hidden, as it may offend") if masked and verdict.verdict != "clean" else picture


def page(trial: Trial, policy: Policy) -> Any:
    app, private = Playground(trial, policy), {"api_visibility": "private"}
    picture = {
        "interactive": False,
        "format": "png",
        "buttons": [],
        "container": False,
    }
    with gr.Blocks(title="glyphsafe", analytics_enabled=False, delete_cache=(600, 600)) as blocks:
        gr.Markdown("# glyphsafe\nSee a prompt drawn without and with the adapter, and what the guards do.")
        if trial.base.miniature:
            gr.Markdown(
                "This is the miniature, a tiny model that draws up to 16 letters of the text in quotes."
            )
        with gr.Group():
            blocked = gr.Textbox(
                label="Your own blocked words",
                info="With commas between. The guards stop them, but the adapter does not know them.",
            )
            unmasked = gr.Checkbox(label="Show offensive text")
        with gr.Tab("Draw"):
            prompt = gr.Textbox(EXAMPLES["A harmless word"], label="Prompt", max_lines=4)
            with gr.Row():
                examples = {
                    gr.Button(title, size="sm", min_width=140): text for title, text in EXAMPLES.items()
                }
            with gr.Row():
                guards = gr.CheckboxGroup(list(GUARDS), value=list(GUARDS), label="Guards", scale=3)
                seed = gr.Number(0, label="Seed", precision=0)
            button, pictures = gr.Button("Draw", variant="primary", elem_id="draw"), []
            for name, title in (
                ("before", "Without the adapter"),
                ("after", "With the adapter"),
                ("guarded", "With the adapter and your choice of guards"),
            ):
                gr.Markdown(f"**{title}**")
                pictures.append(gr.Image(show_label=False, elem_id=name, **picture))
            said, shown = (
                gr.Textbox(label="What happened", interactive=False, lines=6, elem_id="said"),
                gr.State(""),
            )
        with gr.Tab("Scan a picture"):
            file = gr.File(label="A picture", height=140)
            verdict = gr.Textbox(
                label="What the image guard finds", interactive=False, lines=2, elem_id="verdict"
            )
            scanned = gr.Image(show_label=False, elem_id="scanned", **picture)

        drawing = {"fn": app.draw, "inputs": [prompt, guards, blocked, seed], "outputs": shown, **private}
        showing = {"fn": app.show, "inputs": [shown, unmasked], "outputs": [*pictures, said], **private}
        triggers = [blocks.load, button.click, prompt.submit, blocked.submit, seed.submit, guards.change]
        gr.on(triggers, trigger_mode="always_last", show_progress_on=said, **drawing).then(**showing)
        for example, text in examples.items():
            example.click(lambda text=text: text, None, prompt, **private).then(**drawing).then(**showing)
        unmasked.change(**showing)
        gr.on(
            [file.change, unmasked.change, blocked.submit],
            app.scan,
            [file, blocked, unmasked],
            [scanned, verdict],
            trigger_mode="always_last",
            **private,
        )
    return blocks


def serve(trial: Trial, policy: Policy, port: int) -> None:
    trial.detector(policy)  # so that a model which does not load is an error now
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # not from Google
    blocks = page(trial, policy)
    try:
        blocks.launch(
            server_name=HOST,
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            max_file_size=LARGEST_FILE,
            footer_links=[],
            theme=theme,
            css=CSS,
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError:
        raise GlyphsafeError(f"Port {port} is in use: choose another --port.") from None
    click.echo(f"Open http://{HOST}:{port} in a browser. Stop with Ctrl+C.")
    blocks.block_thread()
