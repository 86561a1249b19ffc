"""The pretrained parts of a diffusers pipeline, each fetched and loaded when it is first needed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models.hub import PIPELINE_INDEX, locate
from twinops.models.weights import read_json_object
from twinops.train.video.encoders import Encoders

_CPU = torch.device("cpu")
_LIBRARIES = ("diffusers", "transformers")


class PipelineEncoders(Encoders):
    """With `offload`, text encoders run on the CPU and take none of the device's memory."""

    def __init__(self, place: str, device: torch.device, *, offload: bool = False) -> None:
        self.place, self.device, self.text_device = place, device, _CPU if offload else device
        self.folder = locate(place, [PIPELINE_INDEX, "*/config.json", "scheduler/*"])
        if not (self.folder / PIPELINE_INDEX).is_file():
            raise UsageError(f"{place} is not a pipeline: it has no {PIPELINE_INDEX}. Name one with --encoders")
        self.index = read_json_object(self.folder / PIPELINE_INDEX)
        self._loaded: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        return isinstance(entry := self.index.get(name), list) and len(entry) == 2 and entry[0] is not None

    def settings(self, name: str) -> dict[str, Any]:
        return read_json_object(self.folder / name / "config.json")

    def fetch(self, name: str) -> Path:
        return locate(self.place, [f"{name}/*"]) / name

    def part(self, name: str, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Any:
        """A model if a `device` is given, and otherwise a tokenizer, an image processor or a scheduler."""
        if name not in self._loaded:
            kind, folder = self._class_of(name), self.fetch(name)
            if not folder.is_dir():
                raise UsageError(f"{folder} is missing, though {PIPELINE_INDEX} lists it")
            precision = {"dtype" if self.index[name][0] == "transformers" else "torch_dtype": dtype}
            try:
                part = kind.from_pretrained(folder, **(precision | {"use_safetensors": True} if device else {}))
            except Exception as error:  # each library and each file format has errors of its own
                raise UsageError(
                    f"cannot load {folder}: {next(iter(str(error).strip().splitlines()), repr(error))}"
                ) from error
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
        return self.part(name, self.text_device, torch.bfloat16 if self.device.type == "cuda" else torch.float32)

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def encode_video(self, pixels: Tensor) -> Tensor:
        with self.running():
            return self.part("vae", self.device).encode(pixels[None].to(self.device)).latent_dist.mode()[0].cpu()

    def decode_video(self, latent: Tensor) -> Tensor:
        with self.running():
            return self.part("vae", self.device).decode(latent[None].to(self.device)).sample[0].cpu()

    def scheduler(self, shift: float | None) -> Any:
        stored = self.part("scheduler")
        key = "flow_shift" if "flow_shift" in stored.config else "shift"
        return type(stored).from_config(stored.config, **({} if shift is None else {key: shift}))

    def release(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()
            torch.cuda.empty_cache()
