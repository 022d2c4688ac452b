"""Ways to damage a file. Changing bytes tests the parsers; changing one field at a time reaches what lies behind."""

import copy
import io
import json
import struct
import zipfile

import numpy as np
from google.protobuf.message import Message

_INTEGERS = [0, 1, -1, 2, -2, 3, 5, 7, 16, 17, 100, 255, 4096, 65537, 2**30, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
_FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 3e38, float("inf"), float("nan")]
_TEXTS = ["", "x", "y", "a", "../up", "\0", "%s{0}\n\"';", "linear", "Add", "Reshape", "Loop", "x" * 300]
_NUMERIC_FIELDS = {"i", "ints", "f", "raw_data", "dims", "dim_value", "elem_type", "op_type", "version"}
"""A change to any other field of an ONNX model seldom gets past the first checks."""


def of_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 4, 8, 64])
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[rng.randrange(len(data) + 1) :][:length]
            case 3 | 4:
                data[at - at % 4 : at - at % 4 + 4] = struct.pack("<I", rng.choice(_INTEGERS) % 2**32)
            case _:
                data[at : at + 1] = bytes([rng.choice([rng.randrange(256), rng.randrange(8)])])
    return bytes(data)


def _changed(value, rng, others):
    """Another value of the same type: an extreme, a neighbour, or one from elsewhere in the file."""
    if isinstance(value, bool):
        return not value
    if (alike := [other for other in others if type(other) is type(value)]) and rng.random() < 0.25:
        return rng.choice(alike)
    if isinstance(value, int):
        return rng.choice([rng.choice(_INTEGERS), value + rng.choice([-1, 1]), rng.randrange(-3, 12)])
    if isinstance(value, float):
        return rng.choice(_FLOATS)
    if isinstance(value, str):
        return rng.choice(_TEXTS)
    if len(value) % 4 == 0 and value and rng.random() < 0.8:  # likely the content of a tensor
        width = rng.choice([4, 8]) if len(value) % 8 == 0 else 4
        at, number = width * rng.randrange(len(value) // width), _changed(int(value[0]), rng, ())
        word = struct.pack("<f", rng.choice(_FLOATS)) if rng.random() < 0.2 else (number % 2**64).to_bytes(8, "little")
        return value[:at] + word[:width].ljust(width, b"\0") + value[at + width :]
    return of_bytes(value, rng)


def _places(tree):
    """Each (container, key) of nested lists, dicts and objects."""
    items = tree if isinstance(tree, dict | list) else getattr(tree, "__dict__", {})
    for key in list(items) if isinstance(items, dict) else range(len(items)):
        if isinstance(items[key], np.generic | np.ndarray):
            items[key] = items[key].tobytes() if items[key].dtype == np.uint8 else items[key].tolist()
        if items[key] is not None:
            yield items, key
            yield from _places(items[key])


def of_tree(tree, rng, any_type=False, focus=lambda tree: tree):
    """A copy with a few entries of the part in focus changed, dropped or repeated."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = list(_places(focus(tree)))
        (container, key), values = rng.choice(places), [container[key] for container, key in places]
        value = container[key]
        if any_type and rng.random() < 0.2:
            container[key] = copy.deepcopy(rng.choice([None, [], {}, True, -1, 0.5, "x", rng.choice(values)]))
        elif isinstance(value, int | float | str | bytes):
            container[key] = _changed(value, rng, values)
        elif isinstance(value, list) and value:
            at = rng.randrange(len(value))
            value[at : at + 1] = value[at : at + 1] * rng.choice([0, 2])
        else:
            container[key] = None
    return tree


def _fields(message):
    for field, value in message.ListFields():
        yield message, field.name
        for item in [value] if isinstance(value, Message) else value if field.type == field.TYPE_MESSAGE else ():
            yield from _fields(item)


def of_message(message, rng):
    """The same for protobuf. Raises `ValueError` if a new value does not fit its field."""
    message = copy.deepcopy(message)
    for _ in range(rng.choice([1, 1, 2, 3])):
        fields = list(_fields(message))
        numeric = [(owner, name) for owner, name in fields if name in _NUMERIC_FIELDS]
        owner, name = rng.choice(numeric if numeric and rng.random() < 0.6 else fields)
        values = [getattr(*field) for field in fields]
        values += [item for value in values if hasattr(value, "extend") for item in value]
        value = getattr(owner, name)
        if isinstance(value, Message) or rng.random() < 0.1:
            owner.ClearField(name)
        elif not hasattr(value, "extend"):
            setattr(owner, name, _changed(value, rng, values))
        elif isinstance(value[at := rng.randrange(len(value))], Message) or rng.random() < 0.3:
            value.pop(at) if rng.random() < 0.5 else value.append(value[at])
        else:
            value[at] = _changed(value[at], rng, values)
    return message


def of_json(content, rng):
    return json.dumps(of_tree(json.loads(content), rng, any_type=True)).encode()


def of_archive(content, rng):
    """One member is damaged, and the checksums are made to agree."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(result, "w") as target:
        members = {name: source.read(name) for name in source.namelist()}
        name = rng.choice([*members, *[name for name in members if name.endswith(".json")] * 6])
        if name.endswith(".json"):
            members[name] = of_json(members[name], rng)
        elif rng.random() < 0.5:
            members[name] = members[rng.choice(list(members))]
        else:
            members[name] = of_bytes(members[name][:128], rng) + members[name][128:]
        for name, data in members.items():
            target.writestr(zipfile.ZipInfo(name), data)
    return result.getvalue()
