"""Silence diffusers' and transformers' warnings, which can quote a user's prompt."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module


@contextmanager
def quiet(libraries: tuple[str, ...] = ("diffusers", "transformers")) -> Iterator[None]:
    """Silence the libraries inside the block. A pipeline's warning about a long prompt would quote it."""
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
            elif library == "diffusers" and logging.is_progress_bar_enabled():
                logging.disable_progress_bar()
                restore.callback(logging.enable_progress_bar)
        yield
