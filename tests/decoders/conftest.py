import functools

import pytest

from decoders import llama


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The tiny Llama's folder in one exporter's style. Do not change it."""
    return functools.cache(lambda style: llama.save(tmp_path_factory.mktemp(style), style))
