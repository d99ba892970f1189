"""ONNX's int8 operators, with onnxruntime's own. An integer tensor is traced as its codes.

The scaling into codes and back is written out here, and cancels when the graph is simplified.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mantlet.network import ops
from mantlet.network.ops.base import require
from mantlet.network.readers import functions as fn
from mantlet.network.readers import onnx_layers as layers
from mantlet.network.readers.onnx_ops import CONVERTERS, Call, Converter, converts
from mantlet.network.readers.value import Value


def _spread(values: Any, x: Any, axis: int) -> Any:
    """A scale or zero point, which may be one for each index of `axis`, ready to broadcast."""
    require(not isinstance(values, Value), "its scale and zero point must be stored, not computed")
    values = np.asarray(0 if values is None else values, np.float64)
    if np.size(values) == 1:
        return np.reshape(values, ())
    return np.reshape(values, (-1,) + (1,) * (x.ndim - 1 - axis % x.ndim))


def _centred(codes: Any, zero: Any, axis: int = 0) -> Any:
    return codes - _spread(zero, codes, axis)


def _real(codes: Any, scale: Any, zero: Any, axis: int = 0) -> Any:
    return _centred(codes, zero, axis) * _spread(scale, codes, axis)


def _codes(x: Value, scale: Any, zero: Any, axis: int = 0, *, unit: Any = None) -> Value:
    """`unit` is the worth of 1 in the whole-number sums that `x` stands for, if it does."""
    dtype = np.uint8 if zero is None else zero.dtype
    scale, zero = _spread(scale, x, axis), _spread(zero, x, axis)
    exact = None
    if unit is not None and np.all(unit > 0):
        unit = np.float32(unit)
        exact = ops.Accumulator(np.array(unit, "f8"), np.array(unit / np.float32(scale), "f8"))
    return fn.quantise(x, scale, zero, dtype, exact).affine(1 / scale, zero)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(n: Call, x: Value, scale: Any, zero: Any = None) -> Value:
    if zero is None and n.get("output_dtype"):
        from onnx.helper import tensor_dtype_to_np_dtype

        zero = np.zeros((), tensor_dtype_to_np_dtype(n.get("output_dtype")))
    return _codes(x, scale, zero, n.get("axis", 1), unit=n.unit)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(n: Call, x: Value, scale: Any, zero: Any = None) -> Value:
    return _real(x, scale, zero, n.get("axis", 1))


@converts("DynamicQuantizeLinear")
def _dynamic(n: Call, x: Value) -> list[Any]:
    """Whatever reads the codes works out (codes - zero) * scale, so hand that over at once."""
    return [x.map(ops.DynamicQuantize()), np.ones((), np.float32), np.zeros((), np.uint8)]


@converts("ConvInteger")
def _conv_integer(n: Call, x: Value, weight: Any, x_zero: Any = None, w_zero: Any = None) -> Value:
    return layers.conv(n, _centred(x, x_zero), _centred(weight, w_zero))


@converts("MatMulInteger")
def _matmul_integer(n: Call, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Value:
    return fn.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converts("QLinearConv")
def _qlinear_conv(n: Call, *inputs: Any) -> Value:
    x, weight, output, bias = inputs[:3], inputs[3:6], inputs[6:8], (*inputs, None)[8]
    bias = None if bias is None else bias * (np.float64(x[1]) * weight[1])
    y = layers.conv(n, _real(*x), _real(*weight), bias)
    return _codes(y, *output, unit=_spread(x[1] * weight[1], y, 1))


@converts("QLinearMatMul")
def _qlinear_matmul(n: Call, *inputs: Any) -> Value:
    a, b = _real(*(*inputs[:3], -2)), _real(*(*inputs[3:6], -1))
    return _codes(fn.matmul(a, b), *inputs[6:], unit=inputs[1] * inputs[4])


@converts("com.microsoft.QGemm")
def _qgemm(n: Call, *inputs: Any) -> Value:
    bias, scale, zero = (*inputs, None, None, None)[6:9]
    if bias is not None:
        bias = bias * (np.float64(inputs[1]) * inputs[4] * n.get("alpha", 1.0))
    weight = _real(*(*inputs[3:6], 0 if n.get("transB") else 1))
    y = layers.gemm(n, _real(*inputs[:3]), weight, bias)
    return (
        y
        if scale is None
        else _codes(y, scale, zero, unit=inputs[1] * inputs[4] * n.get("alpha", 1))
    )


@converts("com.microsoft.QLinearConcat")
def _qlinear_concat(n: Call, scale: Any, zero: Any, *parts: Any) -> Value:
    reals = [_real(*parts[start : start + 3]) for start in range(0, len(parts), 3)]
    return _codes(fn.concat(reals, n.get("axis")), scale, zero)


def _qlinear(kind: str, operands: int) -> Converter:
    """A float operator between dequantised inputs and a quantised output."""

    def convert(n: Call, *inputs: Any) -> Value:
        require(not n.get("channels_last"), "it was tuned for one machine; give the plain model")
        reals = [_real(*inputs[3 * i : 3 * i + 3]) for i in range(operands)]
        y = CONVERTERS[kind](replace(n, opset=n.get("opset", n.opset)), *reals)
        scale, zero = (*inputs, None)[3 * operands :][:2]
        return _codes(y, scale, zero)

    return convert


for _kind in ("Add", "Mul"):
    CONVERTERS[f"com.microsoft.QLinear{_kind}"] = _qlinear(_kind, 2)
for _kind in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    CONVERTERS[f"com.microsoft.QLinear{_kind}"] = _qlinear(_kind, 1)


def unit_after(kind: str, inputs: list[Any], units: list[Any], result: Any) -> Any:
    """Follows scales through DequantizeLinear and a float layer, which runs as an int8 one."""
    if kind == "DequantizeLinear":
        return inputs[1].ravel() if isinstance(inputs[1], np.ndarray) else None
    if kind in ("Relu", "Clip"):
        return units[0]
    if kind not in ("Conv", "Gemm", "MatMul") or any(unit is None for unit in units):
        return None
    axis = 1 if kind == "Conv" else -1
    fits = units[0].size == 1 and units[1].size in (1, result.shape[axis])
    return _spread(units[0] * units[1], result, axis) if fits else None
