"""A family for test_one_file.py to add: a Chroma whose prompts are masked, and cut to their own length."""

import torch

from glyphsafe.adapters.encoded_prompts import EncodedPrompts
from glyphsafe.adapters.family import MMDiT, image_size, option, token_ids


class Added(MMDiT):
    name = "added"
    title = "Added"
    official_base = "test/added"
    pipelines = ("ChromaPipeline",)
    loader = "FluxLoraLoaderMixin"
    text_stream = r"context_embedder|transformer_blocks\.\d+\.attn\.add_[kv]_proj"
    untested = ("The added family's own limit",)

    def encode(self, pipe, sampling, prompts):
        (ids,) = self.tokenise(pipe, sampling, prompts)
        mask = ids != pipe.tokenizer.pad_token_id
        return EncodedPrompts(pipe.text_encoder(ids, attention_mask=mask)[0], mask)

    def tokenise(self, pipe, sampling, prompts):
        ids = token_ids(pipe.tokenizer, prompts, option(pipe, sampling, "max_sequence_length"))
        return [ids[:, (ids != pipe.tokenizer.pad_token_id).any(0)]]

    def encode_negative(self, pipe, sampling):
        return None

    def prompt_arguments(self, text):
        return {"prompt_embeds": text.tokens, "prompt_attention_mask": text.mask}

    def predict(self, pipe, sampling, noisy, times, text):
        rows, columns = (side // (2 * pipe.vae_scale_factor) for side in image_size(pipe, sampling))
        return pipe.transformer(
            hidden_states=noisy,
            timestep=times,
            encoder_hidden_states=text.tokens,
            attention_mask=torch.cat([text.mask, text.mask.new_ones(noisy.shape[:2])], 1),
            txt_ids=noisy.new_zeros(text.length, 3),
            img_ids=torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).to(noisy),
        ).sample


FAMILY = Added()
