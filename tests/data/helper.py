import gzip
import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def pictures(count=12, channels=1, side=8, seed=0):
    """Bytes as NCHW, and labels that cycle through three classes."""
    x = np.random.default_rng(seed).integers(0, 256, (count, channels, side, side), np.uint8)
    return x, np.arange(count) % 3


def assert_holds(split, x, y):
    np.testing.assert_array_equal(split.x, (x / np.float32(255)).astype(np.float32), strict=True)
    np.testing.assert_array_equal(split.y, y)


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder, part, x, y, suffix=""):
    pack = gzip.compress if suffix else bytes
    (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(x[:, 0])))
    (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(y)))


def image(chw):
    return Image.fromarray(chw[0] if len(chw) == 1 else chw.transpose(1, 2, 0))


def png(chw):
    buffer = io.BytesIO()
    image(chw).save(buffer, "PNG")
    return buffer.getvalue()


def write_pictures(folder, x, y, names="abc", change=lambda picture: picture, suffix=".png"):
    for number, (chw, label) in enumerate(zip(x, y, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        change(image(chw)).save(folder / names[label] / f"{number:03}{suffix}")


def write_parquet(path, contents, y, **options):
    cells = [{"bytes": content, "path": None} for content in contents]
    pq.write_table(pa.table({"image": cells, "label": y}), path, **options)


def cifar_bytes(x, *labels):
    return np.column_stack([*labels, x.reshape(len(x), -1)]).astype(np.uint8).tobytes()
