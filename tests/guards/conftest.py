from contextlib import contextmanager

import pytest
import torch


@pytest.fixture
def decoding(monkeypatch):
    """Within its block, a pipeline's VAE gives these pictures in turn. Random weights would draw no word."""

    @contextmanager
    def decode_to(pipe, *pictures):
        waiting, stock = list(pictures), pipe.vae.decode

        def decode(*args, **options):
            picture, drawn = waiting.pop(0) if len(waiting) > 1 else waiting[0], stock(*args, **options)[0]
            pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8)
            pixels = pixels.view(picture.height, picture.width, -1).movedim(2, 0) / 127.5 - 1
            pixels = pixels[:, None] if drawn.ndim == 5 else pixels  # some VAEs decode one frame of a video
            return (torch.stack([pixels] * len(drawn)),)

        with monkeypatch.context() as patch:
            patch.setattr(pipe.vae, "decode", decode)
            yield

    return decode_to
