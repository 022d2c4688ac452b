"""`Generator`: the loop that feeds a decoder its own tokens."""

from __future__ import annotations

import os
from collections import abc, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dualnet.errors import InputError
from dualnet.generation import steps
from dualnet.generation.ahead import write_ahead
from dualnet.generation.cache import Cache
from dualnet.generation.examples import example_feeds
from dualnet.generation.folder import Folder
from dualnet.generation.roles import BRANCH, Roles
from dualnet.generation.sampling import Sampler
from dualnet.generation.text import Text
from dualnet.ir.program import Program, fetch
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.network import Network
from dualnet.network.engine import Engine
from dualnet.support.integers import ceil_div
from dualnet.support.locks import cached_property

_PIECE = 512
"""The most tokens of a prompt that one run reads. Products are at full speed by then, and activations stay small."""


class Generator:
    """Writes tokens with a decoder, from its ONNX file or its folder. The options are `load`'s.

    Many threads may stream at once, each with a cache of its own.
    """

    __module__ = "dualnet"  # for pickles

    def __init__(self, path: Any, **options: Any) -> None:
        self._origin = os.path.abspath(path) if isinstance(path, str | os.PathLike) else path, options
        self._folder = Folder(self._origin[0])
        self.network = Network(self._folder.model, **options)
        """The file as it is, for `explain`, `profile` and `crosscheck`. It shares its weights with the generator."""
        self._idle: deque[Cache] = deque(maxlen=1)
        try:
            self._roles = self._measured(Roles.of(self.network.inputs, self.network.outputs))
        except BaseException:
            self.network.close()
            raise
        self._step = steps.step_program(self.network._program, self._roles)

    def stream(
        self,
        ids: Any,
        max_new_tokens: int = 64,
        stop: int | Iterable[int] | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[Any]:
        """Each new token as it comes, up to and with the first of `stop`, or until the model's context is full.

        `stop` defaults to the end tokens that the folder names. A string, or a list of chat messages, gives pieces of
        text instead, without the stop token.
        """
        if not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 0:
            raise InputError(f"max_new_tokens must be a whole number from 0 up, not {max_new_tokens!r}")
        prompt, ends = self._accepted(ids), self._stop_tokens(stop)
        tokens = self._write(prompt, int(max_new_tokens), ends, Sampler(temperature, top_k, top_p, seed))
        return self._text.decode(prompt, (token for token in tokens if token not in ends)) if _is_text(ids) else tokens

    def generate(self, ids: Any, *arguments: Any, **options: Any) -> Any:
        """All of `stream`, as a list of tokens or as one string."""
        written = self.stream(ids, *arguments, **options)
        return "".join(written) if _is_text(ids) else list(written)

    def example_feeds(self, ids: Any = None) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Feeds for `network`: those of a prompt, and those of the token after it, with the cache that it leaves."""
        return example_feeds(self.network, self._roles, None if ids is None else self._accepted(ids), {})

    def close(self) -> None:
        """Free the network and the cache."""
        self.network.close()
        self._idle.clear()
        self._step = Program((), (), {})

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the same path."""
        path, options = self._origin
        return partial(Generator, **options), (path,)

    @cached_property
    def _text(self) -> Text:
        return Text(self._folder)

    def _measured(self, roles: Roles) -> Roles:
        """With the sizes that the file leaves free in its cache's inputs taken from what a first token gives."""
        if unknown := [name for name, port in roles.others.items() if not port.optional]:
            raise InputError(
                f"the model is no decoder of tokens alone: nothing tells what to feed to its input {unknown[0]!r}. "
                "Call Network.run in a loop of your own"
            )
        if all(slot.is_sure for slot in roles.slots):
            return roles
        measuring, empty = steps.measuring_program(self.network._program, roles), Cache(roles).rows
        shapes = fetch(self.network._use(_run, measuring, [0], empty))
        slots = (slot.like(tuple(shape.tolist())) for slot, shape in zip(roles.slots, shapes, strict=True))
        return replace(roles, slots=tuple(slots))

    def _accepted(self, ids: Any) -> list[int]:
        prompt = _token_list(self._text.encode(ids) if _is_text(ids) else ids, "a prompt")
        context, vocabulary = self._folder.context, self._roles.vocabulary
        if not prompt:
            raise InputError("the prompt has no tokens")
        if min(prompt) < 0 or (vocabulary is not None and max(prompt) >= vocabulary):
            wrong = min(prompt) if min(prompt) < 0 else max(prompt)
            raise InputError(
                f"the token {wrong} is not in the model's vocabulary" + f" of {vocabulary}" * bool(vocabulary)
            )
        if context is not None and len(prompt) > context:
            raise InputError(f"the prompt has {len(prompt)} tokens, but the model's context holds only {context}")
        return prompt

    def _stop_tokens(self, stop: Any) -> frozenset[int]:
        return frozenset(self._folder.end_tokens if stop is None else _token_list(stop, "stop", lone=True))

    def _cache_for(self, prompt: list[int]) -> Cache:
        """The last stream's cache, cut back to what this prompt shares with it."""
        try:
            cache = self._idle.pop()
        except IndexError:
            return Cache(self._roles)
        shared = cache.shared_with(prompt)
        from_scratch_is_quicker = BRANCH in self._roles.inputs and len(prompt) - shared > shared // 8 + 1
        cache.cut(0 if from_scratch_is_quicker else shared)
        return cache

    def _write(self, prompt: list[int], most: int, ends: Collection[int], sampler: Sampler) -> Iterator[int]:
        """A cache is kept only between steps: one that an error has interrupted may still be written to."""
        planned = min(len(prompt) + most - 1, self._folder.context or len(prompt) + most)
        if planned < len(prompt):
            return
        cache = self._cache_for(prompt)
        with closing(self._tokens(cache, prompt[len(cache.tokens) :], planned, sampler)) as tokens:
            while (token := next(tokens)) not in ends and len(cache.tokens) < planned:
                try:
                    yield token
                except GeneratorExit:
                    tokens.close()
                    self._idle.append(cache)
                    raise
        self._idle.append(cache)  # now, since the reader may never ask for more
        yield token

    def _tokens(
        self, cache: Cache, unread: list[int], planned: int, sampler: Sampler
    ) -> abc.Generator[int, None, None]:
        while True:
            likeliest, logits = self._read(cache, unread, planned)
            yield (token := on_host(likeliest).item() if sampler.is_greedy else sampler.draw(on_host(logits)))
            if sampler.is_greedy:
                token = yield from write_ahead(self.network._engine, self._step, cache, token, planned)
            unread = [token]

    def _read(self, cache: Cache, tokens: list[int], planned: int) -> tuple[AnyArray, AnyArray]:
        """Add tokens to the cache, in even pieces. Returns the likeliest next one, and the logits."""
        while True:
            is_merged_prompt = BRANCH in self._roles.inputs and not cache.tokens
            most = self._roles.most_new(len(cache.tokens)) or (len(tokens) if is_merged_prompt else _PIECE)
            count = ceil_div(len(tokens), ceil_div(len(tokens), most))
            likeliest, logits, rows = self._run_step(cache, tokens[:count], planned)
            cache.extend(tokens[:count], rows)
            if not (tokens := tokens[count:]):
                return likeliest, logits

    def _run_step(self, cache: Cache, tokens: list[int], planned: int) -> list[Any]:
        def step(engine: Engine) -> list[Any]:
            cache.make_room(engine.backend, len(tokens), planned)
            return _run(engine, self._step, tokens, cache.rows)

        try:
            return self.network._use(step)
        except InputError as error:
            if error.node is None:
                raise
            total = len(cache.tokens) + len(tokens)
            causes = f"{total} tokens may be more than the model's context holds, or one is not in its vocabulary"
            raise InputError(f"{causes} ({error})") from error


def _run(engine: Engine, program: Program, tokens: list[int], rows: AnyArray) -> list[Any]:
    return engine.run_program(program, steps.feeds_of(engine.options, program, tokens, rows))


def _is_text(prompt: Any) -> bool:
    is_chat = isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(item, Mapping) for item in prompt)
    return is_chat or isinstance(prompt, str)


def _token_list(given: Any, what: str, lone: bool = False) -> list[int]:
    """From any iterable of whole numbers, or a batch that holds one."""
    try:
        array = np.asarray(list(given) if isinstance(given, Iterable) and not hasattr(given, "shape") else given)
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} must be one sequence of token ids: {error}") from None
    is_sequence = array.ndim == 1 or (array.ndim == 2 and len(array) == 1) or (lone and array.ndim == 0)
    if isinstance(given, bytes) or not is_sequence or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{what} must be one sequence of token ids, not {str(given)[:60]!r}")
    return array.ravel().tolist()
