"""Tells model files apart by their content, and explains those that hold no model."""

import zipfile
from pathlib import Path

from mantlet.errors import InputError
from mantlet.network import limits

_PICKLE = (
    "it is a pickled checkpoint, and unpickling can run any code, so mantlet never does. Load it "
    "in Python and pass the nn.Module, or export it: "
    'torch.onnx.export(model.eval(), (example,), "model.onnx")'
)
_KERAS = (
    "it is a Keras or TensorFlow model. Convert it with tf.lite.TFLiteConverter, or with "
    'model.export("model.onnx", format="onnx")'
)
_WEIGHTS_ONLY = (
    "it holds weights but no graph. Load them into the nn.Module in Python and pass that, or "
    'export it: torch.onnx.export(model.eval(), (example,), "model.onnx")'
)


def format_of(path: Path) -> str:
    """onnx, tflite or pt2."""
    if path.is_dir():
        raise InputError(
            _KERAS if (path / "saved_model.pb").exists() else "it is a folder, not a model file"
        )
    if not path.is_file():
        raise InputError("there is no such file")
    limits.check_bytes("it", path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(64)
    if start[4:8] == b"TFL3":
        return "tflite"
    if start.startswith(b"PK"):
        return _archive_format(path)
    if not start:
        raise InputError("the file is empty")
    if start.startswith(b"\x80") or path.suffix.lower() in (".pkl", ".pickle", ".joblib"):
        raise InputError(_PICKLE + "; for scikit-learn, use skl2onnx")
    if start.startswith(b"\x89HDF"):
        raise InputError(_KERAS)
    if start[6:10] == b'\0\0{"':
        raise InputError(_WEIGHTS_ONLY)
    if start.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, not the model: run `git lfs pull`")
    return "onnx"


def _archive_format(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise InputError("it is an archive that is damaged or cut short") from error
    if "archive_format" in names:
        return "pt2"
    if names & {"data.pkl", "serialized_exported_program.json"}:
        raise InputError(_PICKLE)
    raise InputError(_KERAS if "model.weights.h5" in names else "it is an archive, not a model")
