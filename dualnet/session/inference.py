"""`InferenceSession`: a `Network` behind ONNX Runtime's methods."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dualnet.errors import BackendError, DualnetWarning, InputError
from dualnet.frontends.onnx import shape_inference
from dualnet.frontends.source import Source, is_tflite
from dualnet.ir.program import Port
from dualnet.ir.tensor import Tensor
from dualnet.network import Network
from dualnet.session.binding import IOBinding
from dualnet.session.descriptions import ModelMetadata, NodeArg, describe
from dualnet.session.options import RunOptions, SessionOptions, check_terminate, network_options
from dualnet.session.profiling import Profile
from dualnet.session.providers import CPU, OPENCL, Provider, choose
from dualnet.session.values import OrtValue, feeds_of
from dualnet.support import interruption
from dualnet.support.text import printable


class InferenceSession:
    """Further keywords are the network's options, and overrule the rest. `disabled_optimizers` names passes that
    dualnet does not have."""

    __module__ = "dualnet.session"  # for pickles

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: Any = None,
        enable_fallback: bool = True,
        **options: Any,
    ) -> None:
        # Libraries read these five.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._providers: list[str] = []
        self._provider_options: dict[str, dict[str, str]] = {}

        self._model, self._keywords = path_or_bytes, options
        self._network_options = network_options(self._sess_options)
        self._enable_fallback = bool(int(enable_fallback))
        self._profile = Profile(self._sess_options.profile_file_prefix) if self._sess_options.enable_profiling else None
        with self._profile.span("session_initialization") if self._profile else contextlib.nullcontext():
            self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Load the model again, on the first of these that can be used."""
        provider, settings, placement = choose(providers or (), provider_options, self._enable_fallback)
        self._is_placed_on_device = placement.get("backend") == "opencl" and not {"backend", "strict"} & {
            name for name, value in self._keywords.items() if value
        }
        try:
            self._load(placement, provider, settings)
        except BackendError as error:
            self._fall_back(error)

    def _load(self, placement: Mapping[str, Any], provider: str, settings: dict[str, str]) -> None:
        self.network = Network(self._model, **{**self._network_options, **placement, **self._keywords})
        """The network itself, for `explain`, `profile` and the rest."""
        self._output_names = list(self.network.outputs)
        self._outputs: dict[str, Port] | None = None
        on_device = {provider if settings else OPENCL: settings or {"device_id": str(self.network.device.index)}}
        self._provider_options = {**(on_device if self.network.backend == "opencl" else {}), CPU: {}}
        self._providers = list(self._provider_options)

    def _fall_back(self, error: BackendError) -> None:
        if not (self._enable_fallback and self._is_placed_on_device):
            raise error
        warnings.warn(f"running on the CPU, because {printable(str(error))}", DualnetWarning, stacklevel=4)
        self._load({"backend": "cpu"}, CPU, {})

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        """A provider's failure is then raised, instead of moving the model to the CPU."""
        self._enable_fallback = False

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        """Computes the outputs that are named, or all of them for None."""
        results = self._compute(output_names, input_feed, False, run_options)
        return [results[name] for name in output_names or self._output_names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = feeds_of(input_dict_ort_values, self.network)
        return [OrtValue(result) for result in self.run(output_names, feeds, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, the error's text)`."""

        def work() -> None:
            try:
                results, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding.run(self.network, partial(self._compute, run_options=run_options))

    def _compute(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], tensors: bool, run_options: RunOptions | None
    ) -> Mapping[str, Any]:
        if run_options is not None:
            if not hasattr(run_options, "terminate"):
                raise InputError(f"run_options must be a RunOptions, not {run_options!r}")
            check_terminate(run_options)
            before = interruption.check.set(partial(check_terminate, run_options))
            try:
                return self._compute(names, feeds, tensors, None)
            finally:
                interruption.check.reset(before)
        network, outputs = self.network, names or None
        run = network.execute if tensors else network.run
        try:
            if (profile := self._profile) is None:
                return run(feeds, outputs=outputs)
            with profile.span("model_run"):
                results = run(feeds, outputs=outputs)
            shapes = [(name, _shapes(data)) for name, data in feeds.items()]
            profile.add_steps((*results, *shapes), partial(network.profile, feeds, outputs=outputs))
            return results
        except BackendError as error:
            if network.backend == "cpu":
                raise
            if self.network is network:  # or else another thread has fallen back already
                self._fall_back(error)
            return self._compute(names, feeds, tensors, None)

    def end_profiling(self) -> str:
        """Writes the trace and returns its path, or "" if no profile is being taken."""
        profile, self._profile = self._profile, None
        if profile is None:
            return ""
        profile.save()
        return profile.path

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def get_inputs(self) -> list[NodeArg]:
        return [describe(port) for port in self.network.inputs.values() if not port.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [describe(port) for port in self.network.inputs.values() if port.has_default]

    def get_outputs(self) -> list[NodeArg]:
        if self._outputs is None:
            network, source = self.network, self.network._model
            if isinstance(source, Source) and not is_tflite(source):
                self._outputs = shape_inference.completed(source, network._options, network.inputs, network.outputs)
            else:
                self._outputs = dict(network.outputs)
        return [describe(port) for port in self._outputs.values()]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self.network._program.metadata
        return ModelMetadata(
            **{name: metadata[name] for name in ModelMetadata.__dataclass_fields__ if name in metadata}
        )

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(settings) for name, settings in self._provider_options.items()}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def __getstate__(self) -> dict[str, Any]:
        """A profile belongs to the process that began it."""
        return vars(self) | {"_profile": None, "_outputs": None}

    @property
    def _sess(self) -> InferenceSession:
        """ONNX Runtime's inner session has the same methods, and the properties below."""
        return self

    inputs_meta = property(get_inputs)
    outputs_meta = property(get_outputs)
    overridable_initializers = property(get_overridable_initializers)
    model_meta = property(get_modelmeta)
    session_options = property(get_session_options)


def _shapes(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return tuple(map(_shapes, data))
    return data.layout.shape if isinstance(data, Tensor) else np.shape(data.numpy() if type(data) is OrtValue else data)
