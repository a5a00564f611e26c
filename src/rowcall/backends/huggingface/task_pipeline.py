"""Speech recognition and object detection, through transformers' own pipelines."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rowcall.backends.images.preparation import not_too_thin
from rowcall.backends.torch.transformer import TransformerModel, read_module, without_kernels
from rowcall.device import Device
from rowcall.errors import InvalidInput, ModelError, RowcallError, needs_extra
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, fingerprint_of, set_verdict
from rowcall.models.model_files import ModelFiles
from rowcall.models.traits import Traits
from rowcall.models.verdict import Verdict
from rowcall.models.with_method import WithMethod
from rowcall.models.wrapper import users_object
from rowcall.tensors import Signature, Tensors, TensorSpec
from rowcall.tensors.json_values import object_array
from rowcall.tensors.methods import RAW
from rowcall.tensors.spec import json_spec

with needs_extra("torch", "A model with safetensors weights"):
    import transformers
    from transformers.models.auto import modeling_auto as auto

log = logging.getLogger("rowcall")

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_GENERATION = "generation_config.json"
_FILES = (
    *(*_PROCESSORS, _GENERATION, "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"),
    *("merges.txt", "normalizer.json", "added_tokens.json", "special_tokens_map.json"),
)
_WINDOW = 30  # seconds of speech that a model hears at once
#: What a pipeline needs for longer speech, by its type. Any other type would drop some of the words.
_LONG_SPEECH: dict[str, dict[str, object]] = {
    "seq2seq_whisper": {"return_timestamps": True},
    "ctc": {"chunk_length_s": _WINDOW},
}
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


def _speech(module: Any, folder: str) -> Callable[[bytes], object]:
    from rowcall.backends.audio_file import MAX_SECONDS, decode_audio

    pipeline = transformers.AutomaticSpeechRecognitionPipeline(
        model=module,
        feature_extractor=transformers.AutoFeatureExtractor.from_pretrained(folder, **_LOCAL),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL),
        device=module.device,
    )
    rate, if_long = pipeline.feature_extractor.sampling_rate, _LONG_SPEECH.get(pipeline.type, {})

    def transcribe(file: bytes) -> object:
        samples = decode_audio(file, rate, MAX_SECONDS if if_long else _WINDOW)
        return pipeline(samples, **if_long if len(samples) > _WINDOW * rate else {})["text"]

    return transcribe


def _detection(module: Any, folder: str) -> Callable[[bytes], object]:
    from rowcall.backends.image_file import decode_image

    processor = transformers.AutoImageProcessor.from_pretrained(folder, **_LOCAL)
    pipeline = transformers.ObjectDetectionPipeline(
        model=module, image_processor=processor, device=module.device
    )
    return lambda file: pipeline(not_too_thin(decode_image(file)))


@dataclass(frozen=True)
class Task:
    name: str
    architectures: Collection[object]
    input: str
    output: TensorSpec
    #: Takes the module and a folder with its small files. Gives the function from a file to its answer.
    open: Callable[[Any, str], Callable[[bytes], object]]


_BOX = {"xmin": 10, "ymin": 20, "xmax": 300, "ymax": 200}
TASKS = (
    Task(
        "speech recognition",
        {*auto.MODEL_FOR_CTC_MAPPING_NAMES.values(), *auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES.values()},
        "audio",
        TensorSpec("text", str, (None,)),
        _speech,
    ),
    Task(
        "object detection",
        set(auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.values()),
        "image",
        json_spec("objects", [[{"score": 0.9, "label": "cat", "box": _BOX}]]),
        _detection,
    ),
)


def open_pipeline(
    files: ModelFiles, source: ModelFiles, config: dict[str, Any], options: ModelConfig, title: str
) -> Model | None:
    """None for a model of no such task. One whose tensors are known takes those too."""
    (architecture, *_) = config.get("architectures") or [""]
    task = next((task for task in TASKS if architecture in task.architectures), None)
    if task is None or not any(map(files.has, _PROCESSORS)):
        return None
    small = {name: files.read(name) for name in _FILES if files.has(name)}
    make = partial(PipelineModel, title, task, small, files.paths(), source, config, options.one_device)
    if task.input == "audio" and options.example is None:
        return make()
    try:
        network = TransformerModel(source, config, options, headless=False)
    except InvalidInput:  # it cannot describe its tensors
        return make()
    try:
        return WithMethod(network, RAW, make)
    except RowcallError as error:
        log.warning("%s takes only tensors: %s", title, error)
        return network


class PipelineModel(Model):
    """Each row runs alone, since padding it to its neighbours' size would change its answer."""

    def __init__(
        self,
        title: str,
        task: Task,
        small_files: dict[str, bytes],
        paths: tuple[Path, ...],
        source: ModelFiles,
        config: dict[str, Any],
        device: Device,
        network: Model | None = None,
    ) -> None:
        """`network` is the same model with its tensor signature, whose weights are then shared."""
        self._recipe = title, task, small_files, paths, source, config, device, network
        self._title, self._task, self._network = title, task, network
        module: Any = users_object(network) if network else read_module(source, config)[0].to(str(device))
        try:
            self._answer = _opened(task, module, small_files)
        except RowcallError:
            raise
        except Exception as error:
            raise ModelError(f"transformers cannot prepare {title} for {task.name}: {error}") from error
        self.signature = Signature([TensorSpec(task.input, bytes, (None,))], [task.output])
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in small_files.items()}
        self.fingerprint = fingerprint_of(source.whole_digest(), task.name, digests, device.kind)
        set_verdict(self, Verdict("independent", "each row runs alone", declared=True))
        if module.can_generate() and module.generation_config.do_sample:
            set_verdict(self, Verdict("coupled", "it samples its words", random=True, row_for_row=True))
        self.traits = Traits(
            platform="pytorch",
            on_gpu=device.kind == "cuda",
            trusted_io=True,
            not_warmed=True,
            size_bytes=sum(weight.nbytes for weight in module.parameters()),
            files=(*paths, *source.paths()),
        )

    def run(self, inputs: Tensors) -> Tensors:
        return {self._task.output.name: object_array(list(map(self._answer, inputs[self._task.input])))}

    def close(self) -> None:
        self._answer = self._closed
        if self._network:
            self._network.close()

    def _closed(self, file: bytes) -> object:
        raise ModelError(f"{self._title} has been closed")

    def __reduce__(self) -> tuple[object, ...]:
        return PipelineModel, self._recipe

    def __repr__(self) -> str:
        return f"<{self._task.name} model {self._title}>"


def _opened(task: Task, module: Any, small_files: dict[str, bytes]) -> Callable[[bytes], object]:
    if module.can_generate():
        if _GENERATION in small_files:
            settings = without_kernels(json.loads(small_files[_GENERATION]))
            module.generation_config = transformers.GenerationConfig.from_dict(settings)
        module.generation_config.use_cache = True
    # transformers reads processors only from a folder, and a worker on another machine has none.
    with tempfile.TemporaryDirectory() as folder:
        for name, data in small_files.items():
            Path(folder, name).write_bytes(data)
        return task.open(module, folder)
