"""Small sound ONNX models that between them reach most of the reader."""

import numpy as np
from onnx import numpy_helper, parser

from graphs import random

_CONSTANTS = {
    "w": random((4, 2, 3, 3)),
    "w3": random((2, 4, 2)),
    "v": np.abs(random((4,))) + 0.5,
    "m": random((6, 6)),
    "gates": random((2, 12, 6)),
    "memory": random((2, 12, 3)),
    "gru": random((1, 9, 6)),
    "gru_memory": random((1, 9, 3)),
    "bytes": random((4, 4, 1, 1), np.int8),
    "scales": np.float32([1, 1, 1.5, 2]),
    "boxes": np.float32([[0, 1, 4, 5], [1, 0, 3, 3]]),
    "grid": random((1, 3, 3, 2)),
    "half": np.float32(0.5),
    "level": np.int8(3),
    "yes": np.True_,
    "three": np.int64(3),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "last": np.int64([-1]),
    "pair": np.int64([0, 0]),
    "sizes": np.int64([1, 3]),
    "pads": np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
    "places": np.int64([[0, 1], [0, 3]]),
    "rows": np.int64([4, 6, 6]),
}
_BODIES = """
a = Conv<group=2, pads=[1,1,1,1], strides=[2,1], dilations=[1,2]>(x, w, v) y = Relu(a)
a = Conv<group=2, auto_pad="SAME_UPPER">(x, w) y = BatchNormalization<epsilon=0.01>(a, v, v, v, v)
y = ConvTranspose<strides=[2,2], output_padding=[1,0], pads=[1,0,1,0]>(x, w)
a = Reshape(x, rows) b = Transpose<perm=[1,0,2]>(a) y = Conv<kernel_shape=[2]>(b, w3)
y, at = MaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1, pads=[1,0,1,0]>(x)
a = AveragePool<kernel_shape=[2,2], count_include_pad=1, pads=[1,1,0,0]>(x) y = GlobalMaxPool(a)
a = LpPool<kernel_shape=[2,2], p=3>(x) y = LRN<size=3>(a)
y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , scales)
y = Resize<mode="cubic", antialias=1, axes=[2,3]>(x, , , sizes)
a = Pad<mode="reflect">(x, pads) y = Pad(a, pads, half)
a = MatMul(x, m) b = Softmax<axis=-1>(a) c = MatMul(b, x) y = LayerNormalization<axis=2>(c, m)
a = Flatten<axis=3>(x) y = Gemm<transB=1, alpha=0.5>(a, m, half)
y = Einsum<equation="bcij,jk->bki">(x, m)
a = InstanceNormalization(x, v, v) b = Gelu<approximate="tanh">(a) y = HardSigmoid<alpha=0.3>(b)
a = ReduceMean<keepdims=0>(x, sizes) b = ReduceLogSumExp(a, last) y = ArgMax<axis=0, select_last_index=1>(b)
a = Slice(x, last, zero, two, last) b, c = Split<axis=1>(a, sizes) y = Concat<axis=1>(c, b)
a = Shape<start=2>(x) b = Concat<axis=0>(last, a) c = Reshape(x, b) d = Unsqueeze(c, one) y = Squeeze(d, one)
a = Gather<axis=1>(x, places) b = Expand(a, one) c = Flatten(b) y = Tile(c, sizes)
a = GatherND(x, places) y = ScatterND<reduction="add">(x, places, a)
a = GatherElements<axis=1>(m, places) y = ScatterElements<axis=1>(m, places, a)
a, at = TopK<axis=2, largest=0>(x, two) y = CumSum<exclusive=1, reverse=1>(a, three)
a = Greater(x, half) b = NonZero(a) y = Cast<to=1>(b)
a = Less(v, half) b = Compress<axis=1>(x, a) y, c, d, e = Unique(b)
a = Unsqueeze(boxes, zero) b = ReduceSum<keepdims=0>(a, last) c = Unsqueeze(b, zero) y = NonMaxSuppression(a, c, two)
y = RoiAlign<output_height=2, output_width=3, sampling_ratio=2>(x, boxes, pair)
y = GridSample<padding_mode="reflection">(x, grid)
a = Reshape(x, rows) y, h, c = LSTM<hidden_size=3, direction="bidirectional">(a, gates, memory)
a = Reshape(x, rows) y, h = GRU<hidden_size=3, linear_before_reset=1>(a, gru, gru_memory)
a = SpaceToDepth<blocksize=2>(x) b = DepthToSpace<blocksize=2, mode="CRD">(a) y = Trilu<upper=0>(b, three)
a = QuantizeLinear(x, half, level) b = DequantizeLinear(a, half, level) y, s, z = DynamicQuantizeLinear(b)
a = QuantizeLinear(x, half, level) y = QLinearConv(a, half, level, bytes, half, level, half, level)
a = ConstantOfShape<value=float[1]{2}>(sizes) b = Constant<value_floats=[0.0,1.0]>() y = OneHot(a, three, b)
a = Neg(three) b = Sign(three) c = Range(a, three, b) y = Mod(c, two)
a = RandomNormalLike<seed=1.0>(x) b = Clip(a, half) c = Pow(b, x) y = Where(yes, c, x)
a = Unsqueeze(x, last) y = DFT<onesided=1>(a)
a = SplitToSequence<axis=1>(x) b = SequenceInsert(a, x) y = ConcatFromSequence<axis=1>(b)
a = ReduceSum(x) b = Less(a, half) y = If<then_branch=t()=>(p){p = Neg(x)}, else_branch=e()=>(q){q = Exp(x)}>(b)
y, all = Loop<body=turn(int64 i, bool go, s)=>(on, t, u){on = Identity(go) t = Add(s, x) u = Tanh(t)}>(three, yes, x)
y, all = Scan<num_scan_inputs=1, scan_input_axes=[1], body=turn(s, e)=>(t, u){t = Add(s, e) u = Neg(t)}>(m, x)
a = local.Twice<gain=3.0>(x) y = local.Twice<gain=0.5>(a)
"""
_MODEL = """
<ir_version: 9, opset_import: ["": 20, "local": 1]>
seed (float[1, 4, 6, 6] x) => (y) {{ {} }}
<domain: "local", opset_import: ["": 20]>
Twice <gain> (u) => (z) {{ k = Constant<value_float: float = @gain>() s = Add(u, u) z = Mul(s, k) }}
"""


def models():
    for body in _BODIES.strip().splitlines():
        model = parser.parse_model(_MODEL.format(body))
        words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
        used = (numpy_helper.from_array(np.asarray(array), name) for name, array in _CONSTANTS.items() if name in words)
        model.graph.initializer.extend(used)
        for index, node in enumerate(model.graph.node):
            node.name = f"node{index}"
        if "local." not in body:
            del model.functions[:]
        yield model
