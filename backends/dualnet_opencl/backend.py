"""The backend protocol, on OpenCL."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast
from weakref import WeakSet

from dualnet.backend import Backend, Device, Executable, Kernel
from dualnet.backend.relay import Relay
from dualnet.ir.constant import WeightStore
from dualnet.ir.graph import Graph, Node, Op
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.options import Options
from dualnet.support.locks import importing
from dualnet_opencl.device import devices
from dualnet_opencl.kernels import prologues, registry
from dualnet_opencl.kernels.products import staging
from dualnet_opencl.kernels.prologues import single_rows
from dualnet_opencl.plan.foresight import Foresight


class OpenCL(Backend):
    """pyopencl is imported only once a device is opened: `auto` lists devices in processes that never use one."""

    name = "opencl"
    plans_for_ranges = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        found = devices.choose(options.device)
        self.device = devices.describe(found)
        self.target = devices.target_of(found, options.storage)
        self.saves_launches = self.target.storage == "buffer"

        with importing:
            from dualnet_opencl.driver.runtime import open_runtime
            from dualnet_opencl.plan.executable import Resources
            from dualnet_opencl.plan.workspace import WorkspacePool

        self.runtime = open_runtime(found)
        self._relays: WeakSet[Relay] = WeakSet()
        self._resources = Resources(
            runtime=self.runtime,
            target=self.target,
            limits=options.limits,
            share_buffers=options.optimize,
            weights=WeightStore(),
            workspaces=WorkspacePool(self.runtime),
            foresight=Foresight(self.target),
        )

    @classmethod
    def devices(cls) -> list[Device]:
        return devices.list_devices()

    @classmethod
    def gpus(cls) -> list[Device]:
        return devices.best_first(devices.list_devices("gpu"))

    def implements(self, op: Op) -> bool:
        return bool(registry.FAMILIES.serving(op))

    def fuses(self, node: Node) -> bool:
        return any(family.fuses for family in registry.FAMILIES.serving(node.op))

    def takes_prologue(self, node: Node, prologue: Node) -> bool:
        return prologues.pays(node, prologue, self.target)

    def takes_gate(self, node: Node) -> bool:
        return single_rows.pays(node, self.target)

    def prepare(self, graph: Graph) -> None:
        staging.skip_narrowing(graph, self.target)

    def kernels(self, node: Node) -> Iterable[Kernel]:
        return registry.variants(node, self.target)

    def compile(self, graph: Graph, kernels: Mapping[Node, Kernel]) -> Executable:
        with importing:
            from dualnet_opencl.plan.executable import ClExecutable

        return ClExecutable(self._resources, graph, kernels)

    def upload(self, memory: AnyArray) -> AnyArray:
        if getattr(memory, "runtime", None) is self.runtime:
            return memory
        return self.runtime.upload(on_host(memory))

    def with_room(self, memory: AnyArray, nbytes: int) -> AnyArray:
        with importing:
            from dualnet_opencl.driver.room import with_room

        return with_room(cast(Any, self.upload(memory)), nbytes)

    def relay(self) -> Relay | None:
        """Each holds a workspace for as long as its stream waits to be read, so there are only a few."""
        with importing:
            from dualnet_opencl.plan.relay import ClRelay
            from dualnet_opencl.plan.workspace import MAX_WORKSPACES

        if len(self._relays) >= MAX_WORKSPACES:
            return None
        self._relays.add(relay := ClRelay(self._resources.workspaces))
        return relay

    def close(self) -> None:
        self._resources.workspaces.clear()
        self.runtime.drop_spares()
