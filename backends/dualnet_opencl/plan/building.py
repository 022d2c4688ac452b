"""From tasks to launches and their programs, within what the device and each built kernel allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from dualnet.backend import KernelFailure
from dualnet.errors import BackendError
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target
from dualnet_opencl.driver.programs import Programs
from dualnet_opencl.kernels.registry import Variant

Built = list[tuple[Launch, Any]]


def build_steps(tasks: Sequence[Task], target: Target, programs: Programs) -> list[Built]:
    """Each task's launches with their programs. Raises one `KernelFailure` for all the tasks that have none."""
    steps: list[Built] = [[] for _ in tasks]
    problems: dict[int, str] = {}
    targets = dict.fromkeys(range(len(tasks)), target)
    while targets:
        emitted = {step: _emit(tasks[step], own) for step, own in targets.items()}
        problems |= {step: text for step, launches in emitted.items() for x in launches if (text := _excess(x))}
        pairs = [(step, launch) for step, launches in emitted.items() if step not in problems for launch in launches]
        tried, targets = targets, {}
        for (step, launch), program in zip(pairs, programs.get([launch for _, launch in pairs]), strict=True):
            if isinstance(program, BackendError):
                problems[step] = str(program)
            elif launch.group_size <= program.max_group or target.ptx:  # NVIDIA's driver says 256 of any kernel
                steps[step].append((launch, program.handle))
            elif program.max_group < tried[step].max_group:
                targets[step] = replace(target, max_group=program.max_group)
            else:
                problems[step] = (
                    f"the kernel {launch.name} needs groups of {launch.group_size}, not {program.max_group}"
                )
        for step in targets:
            steps[step] = []
    if problems:
        raise KernelFailure(problems[min(problems)], [(tasks[step].node, tasks[step].kernel) for step in problems])
    return steps


def _emit(task: Task, target: Target) -> list[Launch]:
    with task.node.blamed():
        return list(cast(Variant, task.kernel).emit(task, target))


def _excess(launch: Launch) -> str | None:
    target = launch.target
    if launch.parameter_bytes > target.max_parameter_bytes:
        return f"the arguments of the kernel {launch.name} take more than {target.max_parameter_bytes} bytes"
    if any(view.buffer.nbytes > target.max_buffer_bytes for view in launch.views):
        return f"the kernel {launch.name} needs a buffer of more than {target.max_buffer_bytes:,} bytes"
    return None
