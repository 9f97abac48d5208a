"""`glyphsafe playground` is `try` in a browser."""

from typing import Any

import click

from ..detector.policy import Policy
from . import flags


@click.command()
@click.option(
    "--port", type=click.IntRange(1, 65535), default=7860, show_default=True, help="The port on localhost."
)
@flags.trial
@flags.policy
def playground(port: int, policy: Policy, **options: Any) -> None:
    """Try an adapter and the guards in a browser.

    It listens on localhost alone, with Gradio's sharing and analytics off. Stop it with Ctrl+C.
    """
    from .jobs.playground import serve
    from .jobs.trial import Trial

    serve(Trial(**options), policy, port)
