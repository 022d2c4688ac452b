"""`IOBinding`: where a run's inputs lie, and where its outputs go."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dualnet.errors import InputError, blaming
from dualnet.ir.tensor import Tensor
from dualnet.network import Network
from dualnet.session.values import CPU, OrtValue, at_address, feeds_of

Compute = Callable[[Sequence[str], Mapping[str, Any], bool], Mapping[str, Any]]
"""The named outputs for these feeds: as tensors on the device if the flag is set, or else as arrays."""


class IOBinding:
    """Bound memory is read and written by each run, not when it is bound."""

    def __init__(self, session: Any) -> None:
        self._input_names, self._output_names = list(session.network.inputs), list(session.network.outputs)
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | str] = {}
        """For each output, the value to write to, or the device on which each run makes a new one."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        with blaming("input", name):
            value = at_address(device_type, element_type, shape, buffer_ptr)
        self.bind_ortvalue_input(name, value)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        _check_name("input", name, self._input_names)
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = CPU,
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run makes a new value on that device, of whatever shape the output has."""
        _check_name("output", name, self._output_names)
        with blaming("output", name):
            on_device = device_type.lower()
            self._targets[name] = (
                on_device if buffer_ptr is None else at_address(device_type, element_type, shape, buffer_ptr)
            )
        self._results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _check_name("output", name, self._output_names)
        if not isinstance(ortvalue, OrtValue):
            raise InputError(f"the output {name!r} must be bound to an OrtValue, not a {type(ortvalue).__name__}")
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [
            target if isinstance(target, OrtValue) else self._results.get(name, OrtValue(None, target))
            for name, target in self._targets.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_on_host(value._data, copy=True) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a run moves its own inputs."""

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for: a run returns when the device is done."""

    def run(self, network: Network, compute: Compute) -> None:
        """No target is written until the run is over and all of them fit, so one may be an input's memory too."""
        if not self._targets:
            raise InputError("no output is bound")
        devices = [x.device_name() if isinstance(x, OrtValue) else x for x in self._targets.values()]
        results = compute(list(self._targets), feeds_of(self._inputs, network), set(devices) != {CPU})
        for name, target in self._targets.items():
            if isinstance(target, OrtValue):
                with blaming("output", name):
                    target.check_room_for(results[name])
        for name, target in self._targets.items():
            if isinstance(target, OrtValue):
                target.store(results[name])
            else:
                self._results[name] = OrtValue(_on_host(results[name]) if target == CPU else results[name], target)


def _check_name(kind: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise InputError(f"there is no {kind} {name!r}; the {kind}s are {known}")


def _on_host(data: Any, copy: bool = False) -> Any:
    if isinstance(data, list):
        return [_on_host(item, copy) for item in data]
    return data.numpy() if isinstance(data, Tensor) else np.array(data) if copy and data is not None else data
