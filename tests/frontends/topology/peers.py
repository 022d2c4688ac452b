"""The primitives as ONNX Runtime and OpenVINO compute them. Arrays are float32."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from frontends.topology.formulas import sides, two


def onnx_op(op, *arrays, outputs=(TensorProto.FLOAT,), **attributes):
    feeds = {f"x{i}": np.ascontiguousarray(array) for i, array in enumerate(arrays) if array is not None}
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
    ]
    results = [helper.make_tensor_value_info(f"y{i}", kind, None) for i, kind in enumerate(outputs)]
    node = helper.make_node(op, list(feeds), [result.name for result in results], **attributes)
    graph = helper.make_graph([node], op, inputs, results)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    arrays = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


def openvino_op(make, *arrays):
    """`make(opset, *inputs)` adds the op. OpenVINO brings a TBB that breaks Intel's OpenCL driver, so this must never
    run in the tests' own process."""
    import openvino
    from openvino import opset2

    inputs = [opset2.parameter(array.shape, np.float32) for array in arrays]
    model = openvino.Model([make(opset2, *inputs).output(0)], inputs)
    compiled = openvino.Core().compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    )
    return compiled([np.ascontiguousarray(array) for array in arrays])[0].copy()


def flat(array):
    return None if array is None else array.ravel()


def convolution(x, weights, bias=None, stride=1, pad=0, dilation=1, groups=1):
    window = {"strides": two(stride), "pads": sum(sides(pad), ()), "dilations": two(dilation)}
    return onnx_op("Conv", x, weights, flat(bias), group=groups, **window)


def binary_convolution(x, weights, pad=0, pad_value=0, dtype=None, **window):
    padded = onnx_op("Pad", x, np.array([0, 0, *two(pad)] * 2), np.float32([pad_value]))
    return convolution(padded, weights, **window)


def deconvolution(x, weights, bias=None, stride=1, pad=0, groups=1, output_size=None):
    swapped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2).reshape(x.shape[1], -1, *weights.shape[2:])
    natural = (np.array(x.shape[2:]) - 1) * stride + weights.shape[2:] - 2 * np.array(pad)
    extra = two(0 if output_size is None else output_size - natural)
    window = {"strides": two(stride), "pads": two(pad) * 2, "output_padding": extra}
    return onnx_op("ConvTranspose", x, swapped, flat(bias), group=groups, **window)


def pooling(x, mode, window=None, stride=1, pad=0, output_size=None):
    geometry = {"kernel_shape": two(window or x.shape[2:]), "strides": two(stride), "pads": two(pad) * 2}
    geometry["ceil_mode"] = int(output_size is None)
    if mode.startswith("average"):
        return onnx_op("AveragePool", x, count_include_pad=int(mode == "average"), **geometry)
    outputs = (TensorProto.FLOAT, TensorProto.INT64)[: 1 + (mode == "max_with_argmax")]
    return onnx_op("MaxPool", x, outputs=outputs, **geometry)


def lrn(x, size, k, alpha, beta, region="across"):
    if region == "across":
        return onnx_op("LRN", x, size=size, bias=float(k), alpha=alpha, beta=beta)
    # OpenVINO is right only where k is 1, so k is taken out of the bracket.
    return k**-beta * openvino_op(lambda ops, v: ops.lrn(v, np.array([2, 3]), alpha / k, beta, 1.0, size), x)


def batch_norm(x, mean, variance, gamma=None, beta=None, eps=1e-5):
    gamma, beta = (np.ones_like(mean), np.zeros_like(mean)) if gamma is None else (gamma, beta)
    return onnx_op("BatchNormalization", x, *map(flat, (gamma, beta, mean, variance)), epsilon=eps)


def crop(x, shape, offset=(0, 0, 0, 0)):
    return onnx_op("Slice", x, np.array(offset), np.add(offset, shape))


def prior_box(x, image_size, min_sizes, max_sizes=(), aspect_ratios=(), variance=0.1, **rest):
    lists = {
        "min_size": min_sizes,
        "max_size": max_sizes,
        "aspect_ratio": aspect_ratios,
        "variance": np.ravel(variance),
    }
    attributes = {"flip": True, "clip": False, "offset": 0.5, "scale_all_sizes": True, **rest}
    attributes |= {name: list(map(float, values)) for name, values in lists.items()} | {
        "step": float(rest.get("step", 0))
    }
    sizes = [np.array(size) for size in (x.shape[2:], image_size)]
    return openvino_op(lambda ops: ops.prior_box(*map(ops.constant, sizes), attributes)).reshape(1, 2, -1, 1)


def with_unused_regions(pool, regions):
    """The peers refuse an unused region, or stop at the first."""
    regions = regions.reshape(-1, 5)
    used = regions[:, 0] != -1
    pooled = pool(regions[used])
    out = np.zeros((len(regions), *pooled.shape[1:]), np.float32)
    out[used] = pooled
    return out


def roi_pooling(x, regions, size, spatial_scale=1, mode="max"):
    def pool(rows):
        if mode == "max":
            return onnx_op("MaxRoiPool", x, rows, pooled_shape=two(size), spatial_scale=float(spatial_scale))
        return openvino_op(lambda ops, *inputs: ops.roi_pooling(*inputs, list(two(size)), 1.0, mode), x, rows)

    return with_unused_regions(pool, regions)


def psroi_pooling(x, regions, group_size, spatial_scale=1):
    settings = (x.shape[1] // group_size**2, group_size, float(spatial_scale), 1, 1, "average")
    return with_unused_regions(
        lambda rows: openvino_op(lambda ops, *v: ops.psroi_pooling(*v, *settings), x, rows), regions
    )


def proposal(scores, deltas, image_info, ratios, scales, feature_stride=16, iou_threshold=0.7, **rest):
    attributes = {"base_size": 16, "min_size": 16, "pre_nms_topn": 6000, "feat_stride": feature_stride, **rest}
    attributes = {name: np.uint32(count) for name, count in attributes.items()} | {"nms_thresh": iou_threshold}
    attributes |= {"ratio": list(map(float, ratios)), "scale": list(map(float, scales))}
    rows = openvino_op(lambda ops, *inputs: ops.proposal(*inputs, attributes), scores, deltas, image_info.ravel())
    for image in rows.reshape(len(scores), -1, 5):  # OpenVINO marks only the first unused row
        image[np.cumsum(image[:, 0] == -1) > 0] = (-1, 0, 0, 0, 0)
    return rows.reshape(-1, 5, 1, 1)
