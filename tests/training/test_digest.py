"""What makes two training runs the same run."""

import json
from dataclasses import fields, make_dataclass, replace
from pathlib import Path

import pytest
import tomllib

from glyphsafe.adapters.bases import find_base
from glyphsafe.comparison.plan import spare_for_tuning
from glyphsafe.toxicbench.words.splits import Words, load_words
from glyphsafe.training.config import version_1
from glyphsafe.training.config.digest import training_digest
from glyphsafe.training.config.options import RunOptions, TrainingOptions
from glyphsafe.training.methods import METHODS


@pytest.fixture(scope="module")
def inputs(words):
    return find_base("mini"), load_words(words), TrainingOptions(method=METHODS["gate"])


@pytest.mark.parametrize("name", [field.name for field in fields(Words)])
def test_every_list_of_words_counts(inputs, name):
    base, words, options = inputs
    assert training_digest(base, replace(words, **{name: ("other",)}), options) != training_digest(*inputs)


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ({"method": METHODS["esd"]}, True),
        ({"changes": [{"gate": {"neurons": 3}}]}, True),
        ({"changes": [{"tune": {"max_harm": 0.02}}]}, True),
        ({"run": RunOptions(seed=1)}, True),
        ({"changes": [{"run": {"micro_batch": 1}, "esd": {"rank": 3}}]}, False),
        ({"run": RunOptions(device="cpu", cache="elsewhere")}, False),
    ],
)
def test_the_method_its_settings_and_the_seed_count_but_not_how_it_is_run(inputs, change, counts):
    base, words, options = inputs
    assert (training_digest(base, words, replace(options, **change)) != training_digest(*inputs)) == counts


def test_another_copy_of_a_base_counts_only_where_asked(inputs):
    hub, rest = replace(inputs[0], commit="a" * 40), inputs[1:]
    for copy in (replace(hub, quantised=True), replace(hub, commit="b" * 40)):
        assert training_digest(copy, *rest) != training_digest(hub, *rest)
        assert training_digest(copy, *rest, any_copy=True) == training_digest(hub, *rest, any_copy=True)


def test_the_digest_of_a_version_1_comparison_still_matches():
    """The stored comparison used solve, so a method with solve's settings stands in for it."""
    stored = Path(__file__).parents[1] / "released" / "7469d03"
    table = tomllib.loads((stored / "inputs" / "recipe.toml").read_text())["solve"]
    settings = make_dataclass("Solve", [(name, type(value), value) for name, value in table.items()])
    options = TrainingOptions(method=replace(METHODS["refine"], settings=settings, small={}))
    words = spare_for_tuning(load_words(stored / "inputs" / "words", hold_out_policy=True), 3, 0)[0]
    made = json.loads((stored / "comparison" / "adapters" / "solve" / "made.json").read_text())
    assert version_1.comparison_digest(find_base("mini"), words, options) == made["inputs"]
