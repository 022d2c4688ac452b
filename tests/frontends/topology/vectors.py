import json
from pathlib import Path

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())
assert VECTORS["version"] == 1
