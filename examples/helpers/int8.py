"""Turns an ONNX graph from `helpers.graph.export` into one that runs on ONNX Runtime's int8 kernels.

Every Linear layer but the output head is quantized. The recipe that keeps most accuracy with fixed scales:

    activations = calibrate("float.onnx", texts, start, prefix)
    per_tensor("float.onnx", "int8.onnx", activations, smooth=True, rotate=True)

`per_tensor` writes what ONNX Runtime's `quantize_static` and `quantize_dynamic` would, as a test checks. It
does so itself in order to smooth and rotate each layer on the way. The rotation is QuaRot's idea
(arXiv 2404.00456), applied to one layer of each block.
"""

import itertools
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from tqdm import tqdm

from helpers.chat import Decoder, open_session
from helpers.graph import quietly, save

ALPHA = 0.7  # SmoothQuant's share of a channel's range that moves from the activations to the weights.
BLOCK = 64  # The number of channels that are rotated together.


def linears(model):
    """The MatMul nodes of the Linear layers. The head is not one: it gives the logits, or has a 2-D input."""
    products = (x for x in model.graph if x.op_type == "MatMul" and not x.outputs[0].is_graph_output())
    return [x for x in products if x.inputs[1].is_initializer() and len(x.inputs[0].shape) == 3]


def calibrate(path, texts, start=None, prefix=(), threads=0):
    """Each Linear layer's inputs (tokens, channels) on `texts`, which are lists of token ids.

    `start` and `prefix` are an absorbed model's, as `Decoder` takes them.
    """
    model = ir.load(path)
    inputs = [node.inputs[0] for node in linears(model)]
    model.graph.outputs.extend(dict.fromkeys(inputs))
    # The copy refers to the original's file of weights, so it must lie beside that.
    copy = Path(path).with_suffix(".calibration.onnx")
    ir.save(model, copy)
    decoder = Decoder(open_session(copy, threads), start, prefix)
    copy.unlink()
    names = [x.name for x in inputs]
    texts = tqdm(texts, unit="text", leave=False)
    results = [decoder.session.run(names, decoder.inputs(decoder.without_prefix(ids))) for ids in texts]
    return [np.concatenate(parts, 1)[0] for parts in zip(*results, strict=True)]


def per_tensor(source, target, activations=None, *, dynamic=False, smooth=False, rotate=False):
    """Quantize with one scale for each tensor of activations, and one for each output channel of a weight.

    Args:
        activations: What `calibrate` gave. Only plain dynamic quantization does without.
        dynamic: Find the activations' scales at run time. Otherwise they are fixed, in QDQ nodes.
        smooth: Apply SmoothQuant, which divides each input channel by a factor that the weight takes over.
        rotate: Multiply the input of each layer that narrows, such as an MLP's last, by a Hadamard matrix,
            and its weight by the inverse. That spreads a spike in one channel over a block of them.
    """
    model = ir.load(source)
    nodes, names = linears(model), (f"int8_{index}" for index in itertools.count())

    def constant(array):
        value = ir.val(next(names), const_value=ir.tensor(np.asarray(array)))
        model.graph.register_initializer(value)
        return value

    def add(operator, *inputs, domain="", **attributes):
        inputs = [x if isinstance(x, ir.Value) else constant(x) for x in inputs]
        new = ir.node(operator, inputs, attributes, domain=domain, outputs=[ir.val(next(names))])
        model.graph.insert_before(node, new)
        return new.outputs[0]

    for node, samples in zip(
        tqdm(nodes, unit="layer", leave=False), activations or [None] * len(nodes), strict=True
    ):
        x, weight = node.inputs[0], node.inputs[1].const_value.numpy()
        channels, outputs = weight.shape
        if smooth:
            peaks, rows = (np.abs(a).max(axis).clip(min=1e-5) for a, axis in ((samples, 0), (weight, 1)))
            factor = peaks**ALPHA / rows ** (1 - ALPHA)
            x, samples, weight = add("Mul", x, 1 / factor), samples / factor, weight * factor[:, None]
        if rotate and channels > outputs:
            matrix = hadamard(np.gcd(channels, BLOCK))
            size = len(matrix)
            blocks = add("MatMul", add("Reshape", x, np.int64([-1, size])), matrix)
            x = add("Reshape", blocks, np.int64([1, -1, channels]))
            samples = samples.reshape(-1, size) @ matrix
            weight = (matrix.T @ weight.reshape(-1, size, outputs)).reshape(weight.shape)

        # Signed weights run several times as fast as unsigned ones on processors with VNNI or AMX.
        scale = np.abs(weight).max(0).clip(min=1e-12) / 127
        integers, zero = np.round(weight / scale).astype(np.int8), np.zeros(outputs, np.int8)
        if dynamic:
            y = add("DynamicQuantizeMatMul", x, integers, scale, zero, domain="com.microsoft")
        else:
            fixed = [constant(a) for a in scale_and_zero(samples.min(), samples.max())]
            x = add("DequantizeLinear", add("QuantizeLinear", x, *fixed), *fixed)
            y = add("MatMul", x, add("DequantizeLinear", integers, scale, zero, axis=1))
        node.outputs[0].replace_all_uses_with(y)
    model.opset_imports.setdefault("com.microsoft", 1)
    RemoveUnusedNodesPass()(model)
    save(model, target)


def scale_and_zero(low, high):
    """The scale and the zero point that map a range onto unsigned bytes."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scale = np.maximum((high - low) / 255, 1e-12).astype(np.float32)
    return scale, np.round(-low / scale).astype(np.uint8)


def hadamard(size):
    """An orthogonal matrix whose entries all have the same magnitude. `size` is a power of 2."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / np.sqrt(size)).astype(np.float32)


def per_block(source, target):
    """Quantize to `MatMulNBits`, which has a scale for every 32 weights and, at run time, 32 activations."""
    with quietly():
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        chosen = {node.name for node in linears(ir.load(source))}
        others = [node.name for node in ir.load(source).graph if node.name not in chosen]
        quantizer = MatMulNBitsQuantizer(str(source), 8, 32, accuracy_level=4, nodes_to_exclude=others)
        quantizer.process()
    save(ir.from_proto(quantizer.model.model), target)
