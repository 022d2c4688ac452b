"""dualnet's OpenCL backend. It uses only the core.

A kernel family is a folder in `kernels/`, with its Python and its `.cl` files. It is found without being listed:

    @family(Negate)                                   # the ops that it serves; `fuses=True` if it takes an epilogue
    def offer(node: Node, target: Target) -> Iterator[Variant]:
        yield Variant(name="negate", emit=emit)       # best first; raise `Refusal` to say why there is none

    def emit(task: Task, target: Target) -> Iterator[Launch]:
        launch = Launch("negate", target)             # negate.cl
        every_axis = [range(task.node.output.rank)]   # one coordinate that runs over all axes
        launch.read("input", task.inputs[0], every_axis)
        launch.result(Result.of(task), every_axis)
        yield launch.over(task.node.output.size)

    KERNEL(negate) {
        int i = get_global_id(0);
        if (i < n.items) finish(-input_load(i), i);
    }

In `codegen`, `Launch` documents what a kernel can be given, `tensors` makes temporaries and packed weights, and
`common.cl` is in front of every kernel. `gather` is a short example with a run-time check.
"""

from dualnet_opencl.backend import OpenCL

__all__ = ["OpenCL"]
