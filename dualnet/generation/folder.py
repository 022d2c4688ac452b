"""What a model's folder says: which file is the decoder, how long its context is, and which tokens end a text."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from dualnet.errors import InputError, ModelError

_USUAL_FILES = ("model.onnx", "decoder_model_merged.onnx")
_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


class Folder:
    """A model that is no path, such as bytes, has a folder with nothing in it."""

    def __init__(self, model: Any) -> None:
        given = Path(model) if isinstance(model, str | os.PathLike) else None
        self.path = given if given is None or given.is_dir() else given.parent
        if self.path and self.path.name == "onnx" and not any(self.path.glob("*config.json")):
            self.path = self.path.parent  # as on the Hugging Face hub
        genai, config = self._section("genai_config.json", "model"), self._section("config.json", "text_config")
        self.model = self._decoder_in(given, genai) if given and given.is_dir() else model
        self.context = self._context(genai, config)
        """The most tokens that the model can attend to, or None if nothing says."""
        self.end_tokens = self._end_tokens(self.settings("generation_config.json"), genai, config)

    def text(self, name: str) -> str | None:
        """A file's content, or None if there is no such file."""
        if self.path is None or not (file := self.path / name).exists():
            return None
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {file} as UTF-8 text: {error}") from error

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if there is no such file."""
        try:
            content = {} if (text := self.text(name)) is None else json.loads(text, parse_float=_number)
        except json.JSONDecodeError as error:
            raise ModelError(f"{name} in {self.path} is not JSON: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{name} in {self.path} must hold a JSON object")
        return content

    def _section(self, name: str, key: str) -> dict[str, Any]:
        whole = self.settings(name)
        return whole | whole[key] if isinstance(whole.get(key), dict) else whole

    def _decoder_in(self, folder: Path, genai: dict[str, Any]) -> Path:
        if isinstance(decoder := genai.get("decoder"), dict) and isinstance(decoder.get("filename"), str):
            return folder / decoder["filename"]
        files = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
        usual = [file for name in _USUAL_FILES for file in files if file.name == name]
        if usual or len(files) == 1:
            return (usual or files)[0]
        if not files:
            raise InputError(f"the folder {folder} holds no .onnx file")
        raise InputError(f"give the path of one of the files in {folder}: {', '.join(file.name for file in files)}")

    def _context(self, *configs: dict[str, Any]) -> int | None:
        named = ((key, config[key]) for config in configs for key in _CONTEXT_KEYS if config.get(key) is not None)
        key, length = next(named, ("", None))
        if length is not None and not (type(length) is int and length > 0):
            raise ModelError(f"{key} in the settings in {self.path} must be a positive whole number, not {length!r}")
        return length

    def _end_tokens(self, *configs: dict[str, Any]) -> tuple[int, ...]:
        named: Any = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), [])
        tokens = tuple(named) if isinstance(named, list) else (named,)
        if not all(type(token) is int for token in tokens):
            raise ModelError(f"eos_token_id in the settings in {self.path} must be whole numbers, not {named!r}")
        return tokens


def _number(text: str) -> float:
    """JSON does not tell 2.0 from 2."""
    return int(number) if (number := float(text)).is_integer() else number
