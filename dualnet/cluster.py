"""Runs a network over many batches on a Dask cluster. It needs the extra `dualnet[dask]`."""

from __future__ import annotations

import itertools
import pickle
import threading
import uuid
import warnings
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np

from dualnet.errors import InputError, UnsupportedError
from dualnet.frontends import open_model
from dualnet.frontends.source import Source
from dualnet.network import Network
from dualnet.options import Options
from dualnet.support.progress import lasting_progress

try:
    import cloudpickle  # type: ignore[import-untyped]
    import dask
    import dask.array as da
    import distributed
except ImportError as error:
    raise UnsupportedError(f"dualnet.cluster needs Dask ({error}); install dualnet[dask]") from error

__all__ = ["ClusterNetwork"]

_Arrays = dict[str, np.ndarray]
_MAX_NETWORKS_PER_WORKER = 8
"""A client that dies closes nothing, so a worker drops the network that it used longest ago."""
_BATCHES_PER_THREAD = 2


class ClusterNetwork:
    """A model on the workers of a Dask cluster. Each loads it once, when it first needs it, and picks its own backend.

    The model and the options are those of `dualnet.load`, but `threads` is 1 by default, since a worker runs a batch
    on each of its threads. A `Network` brings its own options.
    """

    def __init__(self, model: Any, client: Any = None, **options: Any) -> None:
        recipe = _recipe(model, options)
        try:
            self._client = client or distributed.get_client()
        except ValueError:
            raise InputError("there is no Dask cluster; pass a distributed.Client as client=") from None
        self._key = uuid.uuid4().hex
        # The scheduler keeps a task, whereas scattered data dies with its worker.
        self._recipe = self._submit(dask.delayed(bytes)(recipe, dask_key_name=f"dualnet-model-{self._key}"))

    def map(self, batches: Iterable[Mapping[str, Any]], progress: bool = True) -> Iterator[_Arrays]:
        """Each batch's outputs, in the order of the batches. Few are read ahead, so the stream may be endless."""
        total, results = len(batches) if isinstance(batches, Sized) else None, self._results(batches)
        return lasting_progress(results, total, "batches") if progress else results

    def _results(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[_Arrays]:
        ahead = _BATCHES_PER_THREAD * max(sum(self._client.nthreads().values()), 1)
        submitted = (self._submit(self._task(_snapshot(batch))) for batch in batches)
        pending = deque(itertools.islice(submitted, ahead))
        while pending:
            yield pending.popleft().result()
            pending.extend(itertools.islice(submitted, 1))

    def map_array(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Each output as a lazy Dask array. Each chunk along the first axis of the inputs is one batch."""
        counts, batches = _batches(feeds)
        tasks = [self._task(batch) for batch in batches]
        first = self._submit(dask.delayed(_types)(tasks[0])).result()

        def column(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Any:
            shapes = [(count, *shape[1:]) for count in counts]
            _check_rows(name, shape, shapes[0])
            blocks = (dask.delayed(_take)(task, name, due) for task, due in zip(tasks, shapes, strict=True))
            return da.concatenate([da.from_delayed(*pair, dtype) for pair in zip(blocks, shapes, strict=True)])

        return {name: column(name, *kind) for name, kind in first.items()}

    def run(self, feeds: Mapping[str, Any], progress: bool = True) -> _Arrays:
        """What `map_array` describes, computed and brought to this process."""
        counts, batches = _batches(feeds)
        parts = list(self.map(batches, progress))
        for count, outputs in zip(counts, parts, strict=True):
            for name, array in outputs.items():
                _check_rows(name, array.shape, (count, *parts[0][name].shape[1:]))
        return {name: np.concatenate([outputs[name] for outputs in parts]) for name in parts[0]}

    def devices(self) -> dict[str, Any]:
        """The device of each worker that has loaded the model, by the worker's address."""
        return {address: device for address, device in self._client.run(_device, self._key).items() if device}

    def close(self) -> None:
        """Free the model on the workers. Compute the arrays of `map_array` first."""
        recipe, self._recipe = self._recipe, None
        if recipe is not None and self._client.status == "running":
            self._client.run(_forget, self._key, on_error="ignore")

    def __enter__(self) -> ClusterNetwork:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _task(self, feeds: Mapping[str, Any]) -> Any:
        if self._recipe is None:
            raise InputError("the network is closed")
        return dask.delayed(_run_batch, pure=False)(self._key, self._recipe, feeds)

    def _submit(self, task: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.compute(task)


def _recipe(model: Any, options: dict[str, Any]) -> bytes:
    """A pickled function that makes the network. A file's content travels with it."""
    if isinstance(model, Network):
        if options:
            raise InputError(f"a Network brings its own options, so {', '.join(options)} cannot be set")
        return cloudpickle.dumps(partial(pickle.loads, cloudpickle.dumps(model)))
    Options.parse(options)
    model = open_model(model)
    if isinstance(model, Source):
        model = Source(model.whole(), model.path and model.path.absolute())
    return cloudpickle.dumps(partial(Network, model, **{"threads": 1, **options}))


def _snapshot(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Dask sends a batch later, by when its producer may have filled the same arrays with the next."""
    if not isinstance(batch, Mapping):
        raise InputError(f"a batch is a dict from input names to arrays, not a {type(batch).__name__}")
    return {name: data.copy() if isinstance(data, np.ndarray) else data for name, data in batch.items()}


def _batches(feeds: Mapping[str, Any]) -> tuple[tuple[int, ...], list[dict[str, Any]]]:
    """The size and the feeds of each batch. What is not a Dask array goes whole into every batch."""
    shared = _snapshot(feeds)
    arrays = {name: shared.pop(name) for name, data in feeds.items() if isinstance(data, da.Array)}
    lengths = {name: array.shape[0] if array.ndim else None for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or not all(isinstance(length, int) for length in lengths.values()):
        raise InputError(f"the feeds need Dask arrays whose first axes have one known length, but have {lengths}")
    counts = next(iter(arrays.values())).chunks[0]
    blocks = {name: x.rechunk((counts, *x.shape[1:])).to_delayed().ravel() for name, x in arrays.items()}
    return counts, [shared | {name: blocks[name][index] for name in blocks} for index in range(len(counts))]


def _check_rows(name: str, shape: tuple[int, ...], due: tuple[int, ...]) -> None:
    if shape != due:
        raise InputError(
            f"the output {name!r} has shape {shape} where {due} is due: in an array, each item needs one row "
            "of one shape. Leave the output out with outputs=, or use map()"
        )


# What follows runs on the workers.
_networks: OrderedDict[str, Network] = OrderedDict()
_loading = threading.Lock()


def _run_batch(key: str, recipe: bytes, feeds: Mapping[str, Any]) -> _Arrays:
    with _loading:
        network = _networks[key] = _networks.get(key) or pickle.loads(recipe)()
        _networks.move_to_end(key)
        if len(_networks) > _MAX_NETWORKS_PER_WORKER:
            _networks.popitem(last=False)
    return network.run(feeds)


def _types(outputs: _Arrays) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    return {name: (array.shape, array.dtype) for name, array in outputs.items()}


def _take(outputs: _Arrays, name: str, due: tuple[int, ...]) -> np.ndarray:
    _check_rows(name, outputs[name].shape, due)
    return outputs[name]


def _device(key: str) -> Any:
    network = _networks.get(key)
    return network and network.device


def _forget(key: str) -> None:
    if network := _networks.pop(key, None):
        network.close()
