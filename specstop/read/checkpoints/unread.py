"""Formats of weights that specstop does not read, so that an error can name them."""

import re
from collections.abc import Iterable

FORMATS = {  # by the end of a name. The last ones often hold other things than weights.
    r"\.(gguf|ggml)": "GGUF",
    r"\.(onnx|ort)": "ONNX",
    r"\.weights\.json": "Keras's sharded weights",
    r"\.(h5|hdf5)": "HDF5, as older Keras saves it",
    r"\.data-\d+-of-\d+|saved_model\.pb": "TensorFlow's checkpoint or SavedModel",
    r"\.tflite": "TensorFlow Lite",
    r"\.zarray": "Zarr without Orbax's _METADATA, as T5X and older Orbax save it",
    r"\.nemo": "NeMo's archive",
    r"\.eqx": "Equinox",
    r"\.pdparams": "Paddle",
    r"\.params": "MXNet",
    r"\.(mlmodel|mlpackage)": "Core ML",
    r"\.(engine|plan)": "TensorRT",
    r"\.(pte|pt2)": "PyTorch's exported program",
    r"\.ot": "tch-rs",
    r"openvino_model\.(xml|bin)": "OpenVINO",
    r"\.(pkl|pickle|joblib)": "a plain pickle",
    r"\.npy": "NumPy's single array",
}
NOT_READ = "in a format that specstop does not read"
READ = "safetensors, torch.save, .npz, Orbax, Flax's msgpack, .keras or .weights.h5"
CONVERT = f"save the weights in a format that it reads: {READ}."


def unread_format(name: str) -> str | None:
    return next((kind for end, kind in FORMATS.items() if re.search(f"(?i)({end})$", name)), None)


def unread_among(names: Iterable[str]) -> str | None:
    """A phrase for the one of these files that is most surely of weights."""
    found = {kind: name for name in names if (kind := unread_format(name))}
    return next((f"{found[k]}, {NOT_READ}: {k}" for k in FORMATS.values() if k in found), None)
