"""The table of ops. A function's signature is its op's schema, so no attribute can be overlooked.

    @op("LeakyRelu")
    def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value: ...

Positional parameters are the inputs, optional if they have a default and refused if their type is None. Keyword-only
ones are the attributes: one that is not among them, or a value outside a `Literal`, is refused at load. The keywords
in `Context` tell a function about its node instead.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from dualnet.errors import DualnetError, ModelError, UnsupportedError
from dualnet.frontends.onnx.datatypes import native
from dualnet.ir.program import Control, Host, Inline, Lower
from dualnet.support.locks import cached_property

OLDEST_OPSET, NEWEST_OPSET = 7, 29
MICROSOFT = "com.microsoft"

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Function = TypeVar("Function", bound=Callable[..., Any])
Action = Lower | Host | Control | Inline


class Context(NamedTuple):
    node: str
    version: int
    """The opset of the op's domain."""
    outputs: int
    """How many outputs the node names."""
    stream: int
    """A number that no other node has. A function that asks for it gets `RANDOM_STATE` as its first input."""
    narrow_inputs: Ints
    """The type code of each input that is held wider than it is declared, and 0 for the others."""


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _accepted(annotation: Any) -> tuple[type, ...]:
    return tuple(object if kind is Any else get_origin(kind) or kind for kind in _alternatives(annotation))


def _choose(name: str, value: Any, choices: Sequence[Any]) -> Any:
    """Exporters differ in how they capitalise a choice."""
    for choice in choices:
        if str(choice).lower() == str(value).lower():
            return choice
    raise UnsupportedError(f"the attribute {name}={value!r}")


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, tuple[type, ...]]
    """The classes that each input may have."""
    required_inputs: int
    variadic: bool
    attributes: Mapping[str, Any]
    defaults: Mapping[str, Any]
    context: tuple[str, ...]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    action: type[Action]
    reads_narrow: bool
    """Whether its inputs may have one of the `NARROW` types."""
    forwards_to: Sequence[Callable[..., Any]]
    """The functions that its `**attributes` reach, whose keywords it then has too."""
    then: Callable[..., Any] | None
    """The second half of an op whose result's size must be counted first: see `masks`."""

    @cached_property
    def signature(self) -> Signature:
        hints = get_type_hints(self.function)
        parameters = list(inspect.signature(self.function).parameters.values())[self.action is not Host :]
        inputs = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        for function in self.forwards_to:
            hints = get_type_hints(function) | hints
            parameters += inspect.signature(function).parameters.values()
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        attributes = [p for p in keywords if p.name not in Context._fields]
        return Signature(
            inputs={p.name: _accepted(hints[p.name]) for p in inputs},
            required_inputs=sum(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in inputs),
            variadic=any(p.kind is p.VAR_POSITIONAL for p in inputs),
            attributes={p.name: hints[p.name] for p in attributes},
            defaults={p.name: p.default for p in attributes if p.default is not p.empty},
            context=tuple(p.name for p in keywords if p.name in Context._fields),
        )

    def check_inputs(self, names: Sequence[str]) -> None:
        signature = self.signature
        if len(names) > len(signature.inputs) and not signature.variadic:
            raise ModelError(f"it takes at most {len(signature.inputs)} inputs, but has {len(names)}")
        for index, (parameter, kinds) in enumerate(list(signature.inputs.items())[: signature.required_inputs]):
            if index >= len(names) or not (names[index] or isinstance(None, kinds)):
                raise ModelError(f"its input {parameter!r} is missing")
        parameters = list(signature.inputs.items())
        for index, name in enumerate(names):
            parameter, kinds = parameters[min(index, len(parameters) - 1)]
            if name and kinds == (NoneType,):
                raise UnsupportedError(f"the input {parameter}")

    def takes(self, inputs: Sequence[str], attributes: Mapping[str, Any]) -> bool:
        """Whether a node from before `OLDEST_OPSET` has the form that its op still has."""
        try:
            self.check_inputs(inputs)
            for name, value in attributes.items():
                if isinstance(value, int | float | str | tuple):
                    self.attribute(name, value)
        except DualnetError:
            return False
        return self.signature.attributes.keys() <= attributes.keys() | self.signature.defaults.keys()

    def attribute(self, name: str, value: Any) -> Any:
        """The value as the function declares it."""
        if name not in self.signature.attributes:
            raise UnsupportedError(f"the attribute {name}")
        for kind in _alternatives(self.signature.attributes[name]):
            if get_origin(kind) is Literal:
                return _choose(name, value, get_args(kind))
            if kind is bool:  # engines differ on what other numbers mean
                return bool(_choose(name, value, (0, 1)))
            if kind in (float, np.dtype) and isinstance(value, int):
                return native(value) if kind is np.dtype else float(value)
            if get_origin(kind) is tuple and isinstance(value, tuple):
                if get_origin(element := get_args(kind)[0]) is Literal:
                    return tuple(_choose(name, item, get_args(element)) for item in value)
                if all(isinstance(item, element) for item in value):
                    return value
            elif kind is not NoneType and isinstance(value, get_origin(kind) or kind):
                return value
        raise ModelError(f"its attribute {name!r} has the wrong type")

    def bind(self, attributes: Mapping[str, Any], context: Context) -> Callable[..., Any]:
        """The function of one node's action."""
        signature, function = self.signature, self.function
        for name in signature.attributes:
            if name not in attributes and name not in signature.defaults:
                raise ModelError(f"its attribute {name!r} is missing")
        keywords = {**attributes, **{name: getattr(context, name) for name in signature.context}}
        expected, skipped = list(signature.inputs.items()), int(self.action is not Host)

        def call(*arguments: Any, **bodies: Any) -> Any:
            for index, argument in enumerate(arguments[skipped:]):
                name, kinds = expected[min(index, len(expected) - 1)]
                if not isinstance(argument, kinds):
                    found = "absent" if argument is None else "a sequence" if type(argument) is list else "a tensor"
                    raise ModelError(f"its input {name!r} cannot be {found}")
            try:
                return function(*arguments, **(keywords | bodies))
            except DualnetError:
                raise
            except (ValueError, LookupError, ArithmeticError) as error:  # NumPy's own complaint about sizes or values
                raise ModelError(f"its inputs and attributes do not fit together ({error})") from error

        return call


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""By domain and name, the newest version first."""


def op(
    name: str,
    *,
    since: int = 1,
    domain: str = "",
    action: type[Action] = Lower,
    reads_narrow: bool = False,
    forwards_to: Sequence[Callable[..., Any]] = (),
    then: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Register a function for an op, from opset `since` until another takes over."""

    def register(function: Function) -> Function:
        known = OPERATORS.setdefault((domain, name), [])
        known.append(Operator(function, since, action, reads_narrow, forwards_to, then))
        known.sort(key=lambda operator: -operator.since)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    return next((operator for operator in OPERATORS.get((domain, name), ()) if operator.since <= opset), None)
