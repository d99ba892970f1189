"""The `ai.onnx.ml` operators of scikit-learn's linear and MLP classifiers."""

from typing import Any

import numpy as np

from mantlet.network.readers import functions as fn
from mantlet.network.readers.onnx_ops import CONVERTERS, Call, converts
from mantlet.network.readers.source import Label
from mantlet.network.readers.value import Value


@converts("ai.onnx.ml.LinearClassifier")
def _linear_classifier(n: Call, x: Value) -> list[Any]:
    """The scores come out raw: the reader has switched `post_transform` off."""
    weight = np.reshape(n.get("coefficients"), (-1, x.size))
    scores = fn.matmul(x.reshape((1, -1)), weight.T) + np.array(n.get("intercepts", 0.0))
    classes = n.get("classlabels_strings") or n.get("classlabels_ints")
    return [Label(scores, tuple(classes)), scores]


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def _extract(n: Call, x: Any, indices: Any) -> Any:
    if isinstance(indices, Label):
        return CONVERTERS["Gather"](n, x, indices)
    return x.take(fn.constant(indices, "its indices"), -1)


@converts("ai.onnx.ml.Normalizer")
def _normalizer(n: Call, x: Value) -> Value:
    if n.get("norm", "MAX") == "MAX":
        return x / fn.clip(fn.reduce("max", fn.absolute(x), [-1]), low=1e-30)
    return fn.unit_length(x, -1, 1 if n.get("norm") == "L1" else 2)


CONVERTERS |= {
    "ai.onnx.ml.Scaler": lambda n, x: (x - n.get("offset", 0.0)) * np.array(n.get("scale", 1.0)),
    "ai.onnx.ml.Binarizer": lambda n, x: fn.greater(x, n.get("threshold", 0.0)),
    "ai.onnx.ml.Imputer": lambda n, x: x,  # data with gaps is refused, so there is nothing to fill
}
