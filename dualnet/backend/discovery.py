"""Finds backends and their devices."""

from __future__ import annotations

from dualnet.backend import Backend, Device
from dualnet.errors import BackendError, InputError, UnsupportedError
from dualnet.options import Options
from dualnet.support.locks import import_late, importing

ENTRY_POINT_GROUP = "dualnet.backends"
_BUILT_IN = {"cpu": "dualnet_cpu:Cpu", "opencl": "dualnet_opencl:OpenCL", "reference": "dualnet.reference:Reference"}


def _registered() -> dict[str, str]:
    with importing:
        from importlib.metadata import entry_points  # slow, and the built-in backends do without

    return _BUILT_IN | {e.name: e.value for e in entry_points(group=ENTRY_POINT_GROUP) if e.name not in _BUILT_IN}


def backend_class(name: str) -> type[Backend]:
    target = _BUILT_IN.get(name) or _registered().get(name)
    if target is None:
        raise InputError(f"unknown backend {name!r}; choose from auto, {', '.join(_registered())}")
    module, _, attribute = target.partition(":")
    try:
        return getattr(import_late(module), attribute)
    except Exception as error:
        raise BackendError(f"the {name} backend cannot be imported: {error}") from error


def devices() -> list[Device]:
    """Every device of every backend. One that cannot be used says why in `problem`."""
    found = []
    for name in _registered():
        try:
            found += backend_class(name).devices()
        except BackendError as error:
            found.append(Device(name, "none", "none", storages=(), precisions=(), problem=str(error)))
    return found


def open_backend(options: Options) -> Backend:
    """The named backend, on a device that has the storage and precision asked for."""
    backend = backend_class(options.backend)(options)
    device = backend.device
    for option, offered in (("storage", device.storages), ("precision", device.precisions)):
        if getattr(options, option) not in offered:
            backend.close()
            raise UnsupportedError(
                f"{device.name} ({backend.name} backend) has no {option} {getattr(options, option)!r}; "
                f"it offers {', '.join(offered)}"
            )
    return backend
