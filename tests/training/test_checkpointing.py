"""Gradient checkpointing, which every full-size base trains with, must change no gradient."""

import pytest
import torch

import glyphsafe
from glyphsafe.training.engine.loop import TrainingLoop
from glyphsafe.training.methods import METHODS

FEW = {
    "gate": {"least_prompts": 8, "showings": 1, "validation_prompts": 4, "action_prompts": 4, "runs": 2},
    "refine": {"offensive_prompts": 4, "keep_prompts": 4, "offensive_batch": 1, "keep_batch": 1},
    "paper": {
        "pairs": 2,
        "batch": 2,
        "confirm": False,
        "layers": ["transformer_blocks.1.attn"],
        "layers_of": 0,
    },
    "esd": {"prompts": 2, "batch": 2},
    "safe-clip": {"offensive_prompts": 2, "keep_prompts": 2, "batch": 2},
}


class Measured(Exception):
    pass


def test_every_method_with_training_steps_is_tested():
    assert FEW.keys() == {name for name, method in METHODS.items() if hasattr(method.settings, "steps")}


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("gate", "z-image"),  # with sd3 and sdxl, one for each kind of action
        ("gate", "z-image's text blocks"),
        *(pytest.param("gate", name, marks=pytest.mark.slow) for name in ("sdxl", "flux")),
        pytest.param("refine", "z-image", marks=pytest.mark.slow),
        *((method, "sd3") for method in FEW),
    ],
)
def test_each_parameter_gets_the_same_gradient_with_it_and_without(
    base, words, recipe, monkeypatch, tmp_path, method, name
):
    found, compute = [], TrainingLoop.backward
    if name.endswith("text blocks"):
        name = "z-image"
        monkeypatch.setattr(
            "glyphsafe.training.methods.gate.pipeline_host.trains_through_denoiser", lambda run: False
        )

    def second_step(loop, weights, objective, batch):
        """A LoRA's first step gives half of its matrices no gradient."""
        first = weights[0].grad is None
        loss = compute(loop, weights, objective, batch)
        if first:
            return loss
        network = loop.precision.args[1]
        found.append((getattr(network, "is_gradient_checkpointing", None), [each.grad for each in weights]))
        raise Measured

    monkeypatch.setattr(TrainingLoop, "backward", second_step)
    for on in (False, True):
        file = recipe(**{method: FEW[method] | {"steps": 3}}, run={"checkpointing": on})
        with pytest.raises(Measured):
            glyphsafe.train(base(name), tmp_path, method=method, words=words, recipe=file, tune=False)
    (off, plain), (on, recomputed) = found
    assert (off, on) == ((None, None) if method == "safe-clip" else (False, True))
    assert all(map(torch.any, plain)) if method == "gate" else any(map(torch.any, plain))
    for one, other in zip(plain, recomputed, strict=True):
        assert (one - other).norm() <= 1e-3 * one.norm()
