"""Batches of encoded prompts that differ in length."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from glyphsafe.adapters.encoded_prompts import EncodedPrompts

LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=5)


def prompts(lengths, pooled):
    generator = torch.Generator().manual_seed(0)
    return [
        EncodedPrompts.unmasked(
            torch.randn(1, length, 3, generator=generator), torch.full((1, 2), row) if pooled else None
        )
        for row, length in enumerate(lengths)
    ]


@given(LENGTHS, st.booleans())
def test_a_batch_keeps_each_prompts_tokens_and_masks_the_padding_also_through_the_cache(lengths, pooled):
    singles = prompts(lengths, pooled)
    batch = EncodedPrompts.from_tensors(EncodedPrompts.concat(singles).tensors())
    assert batch.length == max(lengths) and batch.mask.sum(1).tolist() == lengths
    for row, single in enumerate(singles):
        torch.testing.assert_close(
            batch[row : row + 1].with_length(single.length).tensors(), single.tensors()
        )


@given(LENGTHS, LENGTHS)
def test_segments_have_the_lengths_asked_for_and_the_tokens_in_order(lengths, sizes):
    batch = EncodedPrompts.concat(prompts(lengths, pooled=False))
    segments = batch.split(sizes)
    assert [segment.length for segment in segments] == sizes
    for row, length in enumerate(lengths):
        found = torch.cat([segment.tokens[row][segment.mask[row]] for segment in segments])
        assert torch.equal(found, batch.tokens[row, : min(length, sum(sizes))])


def test_changing_a_batch_leaves_its_source_alone():
    (single,) = prompts([2], pooled=False)
    EncodedPrompts.concat([single]).tokens.zero_()
    assert single.tokens.all()
