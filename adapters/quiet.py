"""Keeping the libraries' chatter, and with it the prompts, out of the log."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module


@contextmanager
def quiet(libraries: tuple[str, ...] = ("diffusers", "transformers")) -> Iterator[None]:
    """A pipeline's warning about a long prompt quotes it, and the miniature's warns for every prompt."""
    with ExitStack() as restore:
        for library in libraries:
            logging = import_module(f"{library}.utils.logging")
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            if hasattr(logging, "set_tqdm_hook"):  # its bars for loading weights; those for downloads stay
                hook = logging.set_tqdm_hook(
                    lambda bar, args, options: bar(*args, **options | {"disable": True})
                )
                restore.callback(logging.set_tqdm_hook, hook)
        yield
