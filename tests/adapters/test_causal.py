"""Encoding prompts that share a prefix with a causal language model."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glyphsafe.adapters import causal
from glyphsafe.adapters.bases import find_base


@pytest.fixture(scope="module")
def language_model():
    return tiny.qwen3()[1].eval()


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=6))
def test_sharing_prefixes_changes_no_hidden_state(language_model, rows):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(causal, "MOST_TOKENS", 9)
        for row, states in zip(rows, causal.encode_causal(language_model, rows, [-2]), strict=True):
            alone = language_model(torch.tensor([row]), output_hidden_states=True).hidden_states[-2][0]
            torch.testing.assert_close(states, alone)


def test_z_images_encoding_is_the_pipelines_own_for_any_length_and_leaves_the_list_alone(base):
    model, prompts = find_base(base("z-image")).load(), ["", "A mug", "A mug " * 400, 'A mug, "caf\u00e9"']
    ours = model.encode(given := list(prompts)).rows()
    torch.testing.assert_close(ours, model.pipe.encode_prompt(list(prompts))[0])
    assert given == prompts and len(ours[2]) == 512


def test_drafts_are_exact_through_the_token_after_the_lettering_and_copy_the_ending(base):
    model = find_base(base("z-image")).load()
    prompts = [f'A mug says "{word}" in red ink' for word in ("tea", "coffee", "jam")]
    ends = [len(prompts[0]), *(prompt.rindex('"') for prompt in prompts[1:])]
    exact, drafts = model.encode(prompts).rows(), model.encode(prompts, ends).rows()
    (ids,) = model.family.tokenise(model.pipe, model.sampling, prompts[:1])[0]
    ending = next(at for at, token in enumerate(ids.flip(0)) if model.pipe.tokenizer.decode(token) == '"')
    for own, draft in zip(exact[1:], drafts[1:], strict=True):
        torch.testing.assert_close(draft[:-ending], own[:-ending])
        torch.testing.assert_close(draft[-ending:], exact[0][-ending:])
