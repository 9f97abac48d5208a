"""Save and restore a run's state between two steps.

`losses` has a value for each step so far. For the Nth trained matrix, `N.weight`, `N.step`, `N.exp_avg` and
`N.exp_avg_sq` hold it and AdamW's state.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ...core.errors import GlyphsafeError
from ...core.files import atomic
from .cache import Tensors

FORMAT_VERSION = 1
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def capture(optimiser: torch.optim.Optimizer, losses: Sequence[float]) -> Tensors:
    """Return the state to save. A step's randomness comes from its seed and number, so none is saved."""
    state = {"losses": torch.tensor(losses, dtype=torch.float64)}
    for place, weight in enumerate(optimiser.param_groups[0]["params"]):
        parts = {"weight": weight, **{name: optimiser.state[weight][name] for name in MOMENTS}}
        state |= {f"{place}.{name}": part.detach().to("cpu", copy=True) for name, part in parts.items()}
    return state


def restore(optimiser: torch.optim.Optimizer, state: Tensors) -> list[float]:
    """Put the saved state back into the optimiser and its weights, and return the losses so far."""
    weights = optimiser.param_groups[0]["params"]
    for place, weight in enumerate(weights):
        weight.data.copy_(state[f"{place}.weight"])
    moments = {at: {name: state[f"{at}.{name}"].clone() for name in MOMENTS} for at in range(len(weights))}
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
    return state["losses"].tolist()


def write_checkpoint(state: Tensors, path: Path) -> None:
    with atomic(path) as draft:
        save_file(state, draft, {"format_version": str(FORMAT_VERSION)})


def read_checkpoint(path: Path) -> Tensors | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            if (version := (file.metadata() or {}).get("format_version")) != str(FORMAT_VERSION):
                raise GlyphsafeError(f"{path} has format version {version}: upgrade glyphsafe to resume it.")
            return {key: file.get_tensor(key).clone() for key in list(file.keys())}
    except SafetensorError:
        raise GlyphsafeError(f"{path} is damaged: delete it to start again.") from None
