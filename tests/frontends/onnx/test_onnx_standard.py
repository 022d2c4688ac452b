"""Holds the reader to the standard: its schemas, and the node cases that the onnx package generates."""

import numpy as np
import pytest
from onnx import defs, helper

from dualnet.frontends.onnx import registry
from frontends.onnx import node_cases, op_table

STANDARD_OPS = sorted(name for domain, name in registry.OPERATORS if not domain and defs.has(name))


@pytest.mark.parametrize("name", STANDARD_OPS)
def test_signatures_have_the_attributes_and_defaults_of_every_opset(name):
    opsets = [opset for opset in range(7, registry.NEWEST_OPSET + 1) if defs.has(name, opset)]
    assert opsets
    for opset in opsets:
        schema, operator = defs.get_schema(name, opset), registry.find("", name, opset)
        signature = operator.signature
        assert set(schema.attributes) <= set(signature.attributes), opset
        assert signature.variadic or schema.max_input <= len(signature.inputs), opset
        for key, attribute in schema.attributes.items():
            default = signature.defaults.get(key)
            if attribute.default_value.type and default not in (None, ()):  # those are resolved by the function
                given = helper.get_attribute_value(attribute.default_value)
                given = (
                    given.decode() if isinstance(given, bytes) else tuple(given) if isinstance(given, list) else given
                )
                given = operator.attribute(key, given)
                same = np.float32(default) == given if isinstance(given, float) else default == given
                assert same or (name, given) == ("GridSample", "bilinear"), (opset, key)


@pytest.mark.slow
def test_only_the_listed_node_cases_fail():
    found, listed = node_cases.exceptions("cpu"), node_cases.listed()
    assert {name: verdict for name, verdict in found.items() if listed.get(name) != verdict} == {}
    # Which results are a rounding away from their tolerance depends on the CPU.
    assert [name for name, verdict in listed.items() if name not in found and not verdict.startswith("wrong")] == []
    assert len(node_cases.all_cases()) - len(found) >= 1400
    assert sum(verdict.startswith("wrong") for verdict in found.values()) <= 25


@pytest.mark.slow
def test_the_op_table_is_current():
    assert op_table.PAGE.read_text() == op_table.render()
