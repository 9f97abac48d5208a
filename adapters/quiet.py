"""Keeping the libraries' chatter, and with it the prompts, out of the log."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet() -> Iterator[None]:
    """A pipeline's warning about a long prompt quotes it, and the miniature's warns for every prompt."""
    import diffusers
    import transformers

    with ExitStack() as restore:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        yield
