import pytest
import tiny


@pytest.fixture(scope="session")
def lora(base):
    """The file of an untrained, random adapter for a tiny base, by the base's name."""
    return lambda name: tiny.random_adapter(base(name))
