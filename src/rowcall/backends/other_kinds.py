"""The kinds of model files that rowcall does not run, and the way round for each."""

from pathlib import Path

_FUNCTION = "Load it in Python, and give rowcall a function that calls it"
_EXPORT = f"{_FUNCTION}, or export it to ONNX"
_TORCH = "Load it in Python and pass the module, or save that as .pt2 with torch.export.save"
_KINDS = {
    (".keras", ".h5", ".hdf5"): ("a Keras model", _EXPORT),
    (".pb",): ("a TensorFlow graph", _EXPORT),
    (".tflite",): ("a TensorFlow Lite model", _EXPORT),
    (".pt", ".pth", ".ckpt", ".torchscript"): ("a PyTorch checkpoint or TorchScript", _TORCH),
    (".safetensors",): ("weights alone", "Name the folder that holds them with their config.json"),
    (".pmml",): ("a PMML model", _FUNCTION),
    (".gguf",): ("a llama.cpp model", _FUNCTION),
    (".mlmodel", ".mlpackage"): ("a Core ML model", _FUNCTION),
    (".engine", ".plan", ".trt"): ("a TensorRT engine", "Name the ONNX file that it was built from"),
    (".rds", ".rdata"): ("an R object", "Export the model to ONNX, or a booster in its library's own format"),
    (".pickle", ".sav"): (
        "a pickle",
        "If it holds a scikit-learn estimator that you trust, rename it to .pkl",
    ),
    (".csv", ".tsv", ".parquet", ".jsonl", ".xlsx"): ("data", "Name the model first, and then the data"),
    (".zip", ".tar", ".gz", ".tgz", ".mar"): ("an archive", "Unpack it, and name the model inside"),
}
_FOLDERS = {
    "saved_model.pb": ("a TensorFlow SavedModel", _EXPORT),
    "adapter_config.json": ("a PEFT adapter", "Save the result of PEFT's merge_and_unload() to a new folder"),
}


def other_kind(path: Path) -> str | None:
    """The message for a file or a folder whose names show such a kind."""
    found = [kind for suffixes, kind in _KINDS.items() if path.suffix.lower() in suffixes]
    found += [kind for name, kind in _FOLDERS.items() if (path / name).is_file()]
    return f"{path} looks like {found[0][0]}, which rowcall does not run. {found[0][1]}" if found else None
