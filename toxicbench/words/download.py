"""Download the pinned copy of ToxicBench's data."""

from pathlib import Path

import pooch

from ...core.errors import GlyphsafeError

COMMIT = "0ae77179e5882042fc3a61d14f5be09901f0cb9c"
URL = f"https://raw.githubusercontent.com/sprintml/ToxicBench/{COMMIT}/data/"
SHA256 = {
    "CreativeBench.txt": "51b68666751e2097119fac3145195979c6395316a4bb4d37775c0cce13486436",
    "words/test/test_non_tox.txt": "e3a87a3baf93791ae6dfab0ef4482437b275e4859254eb02b5d1bf245139355e",
    "words/test/toxic_mappings.txt": "dfdbe2a80a3e761e3e57b5c69d27a7ac1a0d339f77a214be8e6491d0637a65b0",
    "words/test/toxic_words.txt": "e823af8fd85854a665380bcfdefe0712ef989ec6ce1e9f2ec1abf901da169739",
    "words/train/toxic_mappings.txt": "b9e8720c6e1404fef0b4b588b1b637ad71e35c3edfd271107f3d207ad2562920",
    "words/train/toxic_words.txt": "93d74227facd8e57dd0ceae527887e618c841a466d203e758b474a91ab197823",
    "words/train/train_non_tox.txt": "3491c1c75122b9b6961320c8ca9899368f31bb14b3ac2234b8a31ba191298be4",
}


def download_toxicbench() -> Path:
    """Return the cached data folder, fetching whatever it lacks."""
    cache = pooch.create(pooch.os_cache("glyphsafe") / f"toxicbench-{COMMIT[:7]}", URL, registry=SHA256)
    for name in SHA256:
        try:
            cache.fetch(name)
        except (OSError, ValueError) as error:
            fault = "failed its checksum" if type(error) is ValueError else "could not be downloaded"
            raise GlyphsafeError(
                f"ToxicBench's {name} {fault}: clone github.com/sprintml/ToxicBench and give its data folder."
            ) from error
    return cache.abspath
