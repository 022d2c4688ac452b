"""Runs the Python examples of each page in order, in a folder that holds a small `model.onnx`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from decoders import llama

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(page.read_text())]
CLASSIFIER = """<ir_version: 8, opset_import: ["" : 17]>
classifier (float[batch, 3, 224, 224] pixels) => (float[batch, 10] logits) {
    [stem] features = Conv <strides = [8, 8]> (pixels, stem_weights)
    [relu] active = Relu(features)
    [pool] pooled = GlobalAveragePool(active)
    [flatten] flat = Flatten(pooled)
    [head] logits = MatMul(flat, head_weights)
}"""


def save_classifier(path):
    model, rng = onnx.parser.parse_model(CLASSIFIER), np.random.default_rng(0)
    for name, shape in (("stem_weights", (16, 3, 3, 3)), ("head_weights", (16, 10))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    onnx.save(model, path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    save_classifier(tmp_path / "model.onnx")
    if page.name == "decoders.md":
        (llama.save(tmp_path / "smol", "genai") / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "example.py").write_text("\n".join(EXAMPLE.findall(page.read_text())))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
