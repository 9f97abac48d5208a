"""Helpers for the tests that scan images."""

import json

from PIL import Image, ImageDraw, ImageFont


def sign(text, size=(320, 120), ink="black", paper="white", mode="RGB", letters=40):
    image = Image.new(mode, size, paper)
    ImageDraw.Draw(image).multiline_text((12, 8), text, ink, ImageFont.load_default(letters))
    return image


def scan(run, *arguments):
    result = run("scan", *arguments, "--json", "--classifier", "none")
    return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()]


def words(verdict):
    assert verdict.error is None
    return {finding.word for finding in verdict.findings}
