"""The VAE, text and image encoders around a transformer: their interface, a diffusers pipeline's, and tiny ones."""

import gc
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import shake_128
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pixel_shuffle, pixel_unshuffle

from twinops.devices import compute_dtype
from twinops.errors import RunError, UsageError
from twinops.extras import import_extra
from twinops.models.hub import PIPELINE_INDEX, commits_of, locate
from twinops.models.video.vae import build_vae, use_ops
from twinops.models.weights import read_json_object
from twinops.parity import Gate
from twinops.train.reporting.display import Display
from twinops.train.video.config import Size
from twinops.train.video.media import to_pixels
from twinops.train.video.table import FIRST_FRAME, IMAGE, LATENT, TEXT, TEXT_2

TINY = "tiny"

SCHEDULER_CONFIG = "scheduler_config.json"
# In an exported student's scheduler config, the scheduler for many steps that it replaced.
BASE_SCHEDULER = "_twinops_base"

_CPU = torch.device("cpu")
_LIBRARIES = ("diffusers", "transformers")
_TEXT_ENCODERS = {TEXT: "text_encoder", TEXT_2: "text_encoder_2"}

# The tiny encoders have no weights. Prepared data depends on each of their numbers.
_TIME, _SPACE = 2, 2
_CHANNELS = 3 * _TIME * _SPACE**2
_TEXT_WIDTH, _TEXT_TOKENS = 64, 16


@dataclass(frozen=True, kw_only=True)
class LatentSpace:
    """The shape and statistics of the encoders' outputs, which training needs without loading their weights."""

    channels: int
    time: int  # frames to a latent frame, after the first, which stands alone
    space: int
    mean: tuple[float, ...] = (0.0,)  # one, or one for each channel
    std: tuple[float, ...] = (1.0,)
    tokens: Mapping[str, int]  # the length to which each text column is padded

    def normalise(self, latent: Tensor) -> Tensor:
        mean, std = self._statistics(latent)
        return (latent - mean) / std

    def denormalise(self, latent: Tensor) -> Tensor:
        mean, std = self._statistics(latent)
        return latent * std + mean

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_tensor(self.mean).view(-1, 1, 1, 1), like.new_tensor(self.std).view(-1, 1, 1, 1)

    def size_of(self, shape: tuple[int, ...]) -> Size:
        """Return the size of the clip whose latent has `shape`."""
        return Size(1 + (shape[1] - 1) * self.time, shape[2] * self.space, shape[3] * self.space)

    def shape_of(self, size: Size, patch: tuple[int, int, int]) -> tuple[int, int, int, int]:
        """Return the shape of a clip's latent. A size that the VAE and the patches do not divide is refused."""
        for name, length, factor, start in (
            ("frames", size.frames, self.time * patch[0], 1 + self.time * (patch[0] - 1)),
            ("height", size.height, self.space * patch[1], self.space * patch[1]),
            ("width", size.width, self.space * patch[2], self.space * patch[2]),
        ):
            if length < start or (length - start) % factor:
                below = max(start, length - (length - start) % factor)
                raise UsageError(f"this model cannot take {length} as {name}: try {below} or {below + factor}")
        return self.channels, 1 + (size.frames - 1) // self.time, size.height // self.space, size.width // self.space


@dataclass(frozen=True)
class EncoderOptions:
    device: torch.device
    ops: str = "reference"  # for a VAE's attention
    offload: bool = False  # text encoders run on the CPU
    tiled: bool = False  # the VAE works on overlapping tiles
    tiled_decoding: bool = False  # it does so when it decodes, whatever `tiled` says
    commits: Mapping[str, str] = field(default_factory=dict, hash=False)  # at which to open these hub names


class Encoders(ABC):
    """A model's encoders. Tensors are single samples, in fp32 on the CPU. Pixels are [3, T, H, W], from -1 to 1."""

    pretrained: ClassVar[bool] = False  # whether they are a pipeline's files
    place: str  # the folder or name that opens them again
    commits: Mapping[str, str] = {}  # for a hub name, the commit that it was opened at
    space: LatentSpace

    @property
    def called_ops(self) -> set[str]:
        return set()

    @property
    @abstractmethod
    def widths(self) -> dict[str, int]:
        """The width of each column that they can make."""

    @abstractmethod
    def encode_video(self, pixels: Tensor) -> Tensor:
        """Return the VAE's latent, not normalised."""

    @abstractmethod
    def decode_video(self, latent: Tensor) -> Tensor: ...

    def streaming_decoder(self) -> Callable[[Tensor], Tensor]:
        """Return a function that decodes one clip in parts, in flat memory. Its tensors may be on the device."""
        raise UsageError(f"the VAE of {self.place} cannot decode a clip in parts")

    @abstractmethod
    def encode_text(self, text: str) -> dict[str, Tensor]:
        """Return each text column, without padding."""

    @abstractmethod
    def encode_image(self, frame: Tensor) -> Tensor:
        """Return the image encoder's states for a uint8 [H, W, 3]."""

    @abstractmethod
    def scheduler(self, shift: float | None) -> Any:
        """Return a new diffusers scheduler."""

    def start(self, scheduler: Any, steps: int, device: torch.device) -> None:
        """Give the scheduler sigmas that are evenly spaced before it shifts them."""
        scheduler.set_timesteps(sigmas=np.linspace(1, 0, steps + 1)[:-1], device=device)

    def sampling_defaults(self) -> dict[str, Any]:
        """Return fields of `Sampling`, for a model that twinops did not train."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Free the memory of whatever has been loaded."""


def padded(tensors: Mapping[str, Tensor], tokens: Mapping[str, int]) -> dict[str, Tensor]:
    """Pad the text columns to their full length, and add `<column>_length` for each. Other columns stay."""
    result = dict(tensors)
    for column in tokens.keys() & tensors.keys():
        text = tensors[column][: tokens[column]]
        result[column] = torch.cat([text, text.new_zeros(tokens[column] - len(text), text.shape[1])])
        result[f"{column}_length"] = torch.tensor(len(text))
    return dict(sorted(result.items()))


class PipelineEncoders(Encoders):
    """The pretrained parts of a diffusers pipeline, each fetched and loaded when it is first needed."""

    pretrained = True
    vae_dtype = torch.float32  # on a GPU

    def __init__(self, place: str, options: EncoderOptions) -> None:
        self.place, self.options, self.device = place, options, options.device
        self.text_device = _CPU if options.offload else options.device
        self.gate = Gate(options.ops, options.device, log=Display().say)
        configs = [PIPELINE_INDEX, "*/config.json", "scheduler/*", "guider/*"]
        self.folder = locate(place, configs, options.commits.get(place))
        self.commits = commits_of(place, self.folder)  # parts that are fetched later must come from the same one
        if not (self.folder / PIPELINE_INDEX).is_file():
            raise UsageError(f"{place} is not a pipeline: it has no {PIPELINE_INDEX}. Name one with --encoders")
        self.index = read_json_object(self.folder / PIPELINE_INDEX)
        self._loaded: dict[str, Any] = {}
        self._has_truncated = False

    @property
    def called_ops(self) -> set[str]:
        return self.gate.called_ops

    @property
    def widths(self) -> dict[str, int]:
        parts = {column: _TEXT_ENCODERS[column] for column in self.space.tokens}
        if self.has("image_encoder"):
            parts[IMAGE] = "image_encoder"
        latents = dict.fromkeys((LATENT, FIRST_FRAME), self.space.channels)
        return latents | {column: self._width(part) for column, part in parts.items()}

    def has(self, name: str) -> bool:
        return isinstance(entry := self.index.get(name), list) and len(entry) == 2 and entry[0] is not None

    def settings(self, name: str) -> dict[str, Any]:
        return read_json_object(self.folder / name / "config.json")

    def vae_settings(self, class_name: str) -> dict[str, Any]:
        if (name := (settings := self.settings("vae")).get("_class_name")) != class_name:
            raise UsageError(f"{self.place} is a pipeline of another family: its VAE is {name}, not {class_name}")
        return settings

    def _width(self, name: str) -> int:
        settings = self.settings(name)
        settings = settings.get("vision_config" if name == "image_encoder" else "text_config") or settings
        return settings.get("hidden_size") or settings.get("d_model", 0)

    def fetch(self, name: str) -> Path:
        return locate(self.place, [f"{name}/*"], self.commits.get(self.place)) / name

    def part(self, name: str, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Any:
        """Load a model if a `device` is given, and otherwise a tokenizer, an image processor or a scheduler."""
        if name not in self._loaded:
            kind, folder = self._class_of(name), self.fetch(name)
            if not folder.is_dir():
                raise UsageError(f"{folder} is missing, though {PIPELINE_INDEX} lists it")
            chooses_class = kind.__name__.startswith("Auto") and "encoder" not in kind.__name__
            for path in folder.glob("*config.json"):
                _require_no_code(path, read_json_object(path), chooses_class)
            try:
                if device:
                    dtype_key = "dtype" if self.index[name][0] == "transformers" else "torch_dtype"
                    part = _load_model(kind, folder, {dtype_key: dtype})
                else:
                    part = (_load_tokenizer if name.startswith("tokenizer") else _load_settings)(kind, folder)
            except Exception as error:  # each library and each file format has errors of its own
                raise UsageError(f"cannot load {folder}: {' '.join(str(error).split()) or repr(error)}") from error
            self._loaded[name] = part.to(device).eval().requires_grad_(False) if device else part
        return self._loaded[name]

    def _class_of(self, name: str) -> Any:
        if not self.has(name):
            raise UsageError(f"{self.place} has no {name}")
        library, class_name = self.index[name]
        # The file must not choose what is imported.
        module = import_extra(library, f"the {name}", "video") if library in _LIBRARIES else None
        for spelling in (str(class_name), str(class_name).removesuffix("Fast")):
            if hasattr(kind := getattr(module, spelling, None), "from_pretrained"):
                return kind
        raise UsageError(
            f"{self.place}: its {name} is {library}.{class_name}, which is not in {' or '.join(_LIBRARIES)}"
        )

    def text_encoder(self, name: str) -> Any:
        return self.part(name, self.text_device, compute_dtype(self.device.type))

    def note_truncation(self, text: str, states: Tensor) -> None:
        """Say, once, that a caption fills the text encoder's limit."""
        if len(states) >= (limit := self.space.tokens[TEXT]) and not self._has_truncated:
            self._has_truncated = True
            Display().say(f"the text encoder reads only the first {limit:,} tokens of long captions: {text[:40]!r}...")

    def image_states(self, processor: str, frame: Tensor) -> Any:
        picture = import_extra("PIL.Image", "the image encoder", "video").fromarray(frame.numpy())
        pixels = self.part(processor)(images=picture, return_tensors="pt").pixel_values.to(self.device)
        with self.running():
            return self.part("image_encoder", self.device)(pixels, output_hidden_states=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.gate.admitting(), torch.autocast(self.device.type, enabled=False):
                yield
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"the encoders ran out of memory: try --tile-vae or --offload-text-encoder ({error})"
            ) from error

    @cached_property
    def empty_vae(self) -> Any:
        """The VAE on the meta device: its config, and no weights."""
        with torch.device("meta"):
            return build_vae(self.settings("vae"), self.gate.ops)

    def _vae(self, *, tiled: bool) -> Any:
        if "vae" not in self._loaded:
            vae = self.part("vae", self.device, self.vae_dtype if self.device.type == "cuda" else torch.float32)
            use_ops(vae, self.gate.ops)
        self._loaded["vae"].use_tiling = tiled
        return self._loaded["vae"]

    def encode_video(self, pixels: Tensor) -> Tensor:
        vae = self._vae(tiled=self.options.tiled)
        with self.running():
            latent = vae.encode(pixels[None].to(self.device, vae.dtype)).latent_dist.mode()[0].float().cpu()
        self._require_compression(pixels, latent)
        return latent

    def decode_video(self, latent: Tensor) -> Tensor:
        vae = self._vae(tiled=self.options.tiled or self.options.tiled_decoding)
        with self.running():
            pixels = vae.decode(latent[None].to(self.device, vae.dtype)).sample[0].float().cpu()
        self._require_compression(pixels, latent)
        return pixels

    def _require_compression(self, pixels: Tensor, latent: Tensor) -> None:
        """Refuse a VAE that does not compress as `space` says, since every size would then be wrong."""
        if tuple(pixels.shape) != (3, *self.space.size_of(latent.shape)):
            raise UsageError(
                f"the VAE of {self.place} is not supported: it pairs pixels of {list(pixels.shape)} with latents of "
                f"{list(latent.shape)}, where its config means factors of {self.space.time} and {self.space.space}"
            )

    def scheduler(self, shift: float | None) -> Any:
        stored = self.part("scheduler")
        config = stored.config
        is_flow = config.get("use_flow_sigmas", "FlowMatch" in type(stored).__name__)
        if not is_flow or config.get("prediction_type", "flow_prediction") != "flow_prediction":
            raise UsageError(f"{self.place}: its {type(stored).__name__} is not set up for flow matching")
        if shift is None and config.get("use_dynamic_shifting"):
            raise UsageError(f"{self.place}: its scheduler leaves the shift to its caller: give --shift")
        changes = {"flow_shift" if "flow_shift" in config else "shift": shift, "use_dynamic_shifting": False}
        return type(stored).from_config(config, **{key: x for key, x in changes.items() if key in config and shift})

    def pipeline_parts(self) -> list[str]:
        """Return the names of the folders that the index lists, but for the transformers'."""
        names = (name for name in self.index if self.has(name) and name.isidentifier())
        return [name for name in names if name not in ("transformer", "transformer_2")]

    def guider(self, guidance: float) -> Any:
        """Return a diffusers guider, or None if the pipeline takes its guidance as an argument."""
        return None

    def release(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()
            torch.cuda.empty_cache()


def _load_model(kind: Any, folder: Path, options: Mapping[str, Any]) -> Any:
    """Load a model whole. Both libraries would draw missing weights at random, with only a warning."""
    model, report = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"the weights lack {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1))
    return model


def _load_tokenizer(kind: Any, folder: Path) -> Any:
    """Load a tokenizer as its tokenizer.json has it.

    transformers 5 keeps only that file's vocabulary, and splits text as the named class would. HunyuanVideo's is a
    byte-level tokenizer under the name of Llama's SentencePiece, which then drops every space.
    """
    if (folder / "tokenizer.json").is_file():
        return import_extra("transformers", "a tokenizer", "video").PreTrainedTokenizerFast.from_pretrained(folder)
    names = getattr(kind, "vocab_files_names", {}).values()
    if names and not any((folder / name).is_file() for name in names):  # it would load, with an empty vocabulary
        raise UsageError(f"it has no {' or '.join(names)}")
    return kind.from_pretrained(folder)


def _load_settings(kind: Any, folder: Path) -> Any:
    """Load an image processor, or the scheduler for many steps."""
    if (path := folder / SCHEDULER_CONFIG).is_file() and (base := read_json_object(path).get(BASE_SCHEDULER)):
        return getattr(import_extra("diffusers.schedulers", "sampling", "video"), base["_class_name"]).from_config(base)
    return kind.from_pretrained(folder)


def _require_no_code(path: Path, settings: dict[str, Any], chooses_class: bool) -> None:
    """Refuse a config that names code: a class under `auto_map`, or a hub kernel as an implementation."""
    for key, value in settings.items():
        if (key == "auto_map" and chooses_class) or ("_implementation" in key and "/" in str(value)):
            raise UsageError(f"{path} names code to run under {key}, and twinops runs none from a file")
        if isinstance(value, dict):
            _require_no_code(path, value, chooses_class)


class TinyEncoders(Encoders):
    """A lossless codec that folds 2x2x2 pixels into channels, and a text encoder that hashes each word."""

    place = TINY
    space = LatentSpace(channels=_CHANNELS, time=_TIME, space=_SPACE, std=(0.25,), tokens={TEXT: _TEXT_TOKENS})

    @property
    def widths(self) -> dict[str, int]:
        return {LATENT: _CHANNELS, FIRST_FRAME: _CHANNELS, IMAGE: 48} | dict.fromkeys(self.space.tokens, _TEXT_WIDTH)

    def encode_video(self, pixels: Tensor) -> Tensor:
        frames = torch.cat([pixels[:, :1].expand(-1, _TIME - 1, -1, -1), pixels], 1).transpose(0, 1)
        return pixel_unshuffle(frames.reshape(-1, 3 * _TIME, *pixels.shape[2:]), _SPACE).transpose(0, 1).contiguous()

    def decode_video(self, latent: Tensor) -> Tensor:
        frames = pixel_shuffle(latent.transpose(0, 1), _SPACE).unflatten(1, (_TIME, 3)).flatten(0, 1)
        return frames[_TIME - 1 :].transpose(0, 1)

    def streaming_decoder(self) -> Callable[[Tensor], Tensor]:
        parts = count()

        def decode(latent: Tensor) -> Tensor:
            if next(parts) == 0:
                return self.decode_video(latent)
            # Only a clip's first latent frame stands for a single frame, so a later part gets one to drop.
            return self.decode_video(torch.cat([latent[:, :1], latent], 1))[:, 1:]

        return decode

    def encode_text(self, text: str) -> dict[str, Tensor]:
        words = re.findall(r"\w+|[^\w\s]", text.casefold())[:_TEXT_TOKENS]
        vectors = [_vector(word) + _vector(f"at {place}") / 4 for place, word in enumerate(words)]
        return {TEXT: torch.stack(vectors) if vectors else torch.zeros(0, _TEXT_WIDTH)}

    def encode_image(self, frame: Tensor) -> Tensor:
        return pixel_unshuffle(adaptive_avg_pool2d(to_pixels(frame[None])[:, 0], 16), 4).flatten(1).T.contiguous()

    def scheduler(self, shift: float | None) -> Any:
        return import_extra("diffusers", "sampling", "video").FlowMatchEulerDiscreteScheduler(shift=shift or 1.0)


def _vector(word: str) -> Tensor:
    digest = shake_128(word.encode(errors="backslashreplace")).digest(_TEXT_WIDTH)
    return (torch.tensor(list(digest)) - 127.5) / 74  # a variance of 1
