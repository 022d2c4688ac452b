"""Between text and tokens, by a folder's tokenizer and chat template."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from dualnet.errors import InputError, ModelError, UnsupportedError
from dualnet.generation.folder import Folder
from dualnet.support.locks import import_late

Messages = Sequence[Mapping[str, Any]]
_CONTEXT_TOKENS = 8  # before the first new one, whose spelling may depend on them
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def _import(name: str) -> Any:
    try:
        return import_late(name)
    except ImportError as error:
        raise UnsupportedError(f"text needs the package {error.name}: install dualnet[text]") from error


class Text:
    def __init__(self, folder: Folder) -> None:
        if (content := folder.text("tokenizer.json")) is None:
            raise InputError("text needs a tokenizer.json beside the model; without one, give token ids")
        self._folder, self._tokenizers = folder, _import("tokenizers")
        try:
            self._tokenizer = self._tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # the package raises nothing narrower
            raise ModelError(f"tokenizer.json in {folder.path} is no tokenizer: {error}") from error
        self._tokenizer.no_truncation()  # settings that training left in the file
        self._tokenizer.no_padding()

    def encode(self, prompt: str | Messages) -> list[int]:
        """A chat template spells out the special tokens itself."""
        text = prompt if isinstance(prompt, str) else self._chat(prompt)
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids

    def decode(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that the tokens add to the prompt's, in pieces of whole characters."""
        stream = self._tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in prompt[-_CONTEXT_TOKENS:]:
            stream.step(self._tokenizer, token)
        return filter(None, (stream.step(self._tokenizer, token) for token in tokens))

    def _chat(self, messages: Messages) -> str:
        jinja2, settings = _import("jinja2"), self._folder.settings("tokenizer_config.json")
        environment = _import("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        names = {name: _spelling(settings[name]) for name in _SPECIAL_TOKENS if settings.get(name)}
        names |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        try:
            template = environment.from_string(_without_training_marks(self._template(settings)))
            return template.render(messages=messages, add_generation_prompt=True, **names)
        except (jinja2.TemplateError, TypeError) as error:
            raise ModelError(f"the chat template in {self._folder.path} failed: {error}") from error

    def _template(self, settings: Mapping[str, Any]) -> str:
        template = self._folder.text("chat_template.jinja") or settings.get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
            template = next(named, {}).get("template")
        if not isinstance(template, str):
            raise InputError(
                f"{self._folder.path} has no chat template, in chat_template.jinja or tokenizer_config.json"
            )
        return template


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _without_training_marks(template: str) -> str:
    """A `generation` block only marks the assistant's words, which it leaves as they are."""
    return re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", template)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")
