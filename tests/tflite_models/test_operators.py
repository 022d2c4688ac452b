import pytest

from tflite_models.cases import PLAIN, QUANTIZED
from tflite_models.files import check


@pytest.mark.parametrize("name", PLAIN)
def test_operator_matches_litert(name):
    check(PLAIN[name])


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantised_operator_is_within_one_step_of_litert(name):
    check(QUANTIZED[name], steps=1)
