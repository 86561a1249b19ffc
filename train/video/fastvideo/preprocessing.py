"""Convert the flags of FastVideo's two preprocessing programs to the settings of `twinops prepare`."""

from pathlib import Path

from twinops.train.video.fastvideo.conversion import UNREAD, Conversion, Imported
from twinops.train.video.fastvideo.flags import Flags, count, number, switch

_TASKS = "t2v", "i2v", "text_only", "ode_trajectory"
_SHARED = "model_path", "mode", "workload_type"


class PreprocessingConversion(Conversion):
    NO_EFFECT = {  # noqa: RUF012
        **dict.fromkeys(("preprocess_video_batch_size", "dataloader_num_workers"), "clips are encoded one by one"),
        **dict.fromkeys(("samples_per_file", "flush_frequency"), "twinops sizes its own chunks"),
        **dict.fromkeys(("model_type", "validation_dataset_file", "num_latent_t", "cache_dir"), UNREAD),
        "text_max_length": "the text encoder's own limit holds",
        "video_loader_type": "FFmpeg decodes",
        "seed": "nothing is drawn",
        "flow_shift": "it is for trajectories",
    }

    def __init__(self, flags: Flags) -> None:
        super().__init__(flags)
        self._is_workflow = bool(flags.under("preprocess"))

    def key(self, name: str) -> str:
        return f"preprocess.{name}" if self._is_workflow and name not in _SHARED else name

    def result(self) -> Imported:
        if not (place := self.take("model_path", str)):
            raise self.stop("the command names no model with --model_path")
        self.open_model(place, self.flags.entry_point)
        self.require("mode", str.lower, "preprocess", "a preprocessing command has preprocess")
        if self._is_workflow:
            task = self.take(task_name := "workload_type", str.lower, "t2v")
            if self.take("dataset_type", str.lower, "hf") != "merged":
                self.refuse("dataset_type", "it must be merged: download the clips, and name their folder")
            clips, out = self._path("dataset_path"), self._path("dataset_output_dir") / "training_dataset"
        else:
            task = self.take(task_name := "preprocess_task", str.lower, "t2v")
            clips, out = self._path("data_merge_path"), self._path("output_dir") / "combined_parquet_dataset"
        if task not in _TASKS:
            self.refuse(task_name, f"it must be one of {', '.join(_TASKS)}")
        if task == "ode_trajectory":
            self.note(task_name, "only the text is encoded, since the ode recipe makes its own trajectories")
        self._clips(has_clips=task in ("t2v", "i2v"))
        table = self.table(self.model.preset, 1)
        return Imported(table, self.flags.launched or 1, str(out), self.converted, self.no_effect, str(clips))

    def _path(self, name: str) -> Path:
        if not self.has(name):
            self.refuse(name, "the command needs it")
        return Path(self.take(name, str, ""))

    def _clips(self, *, has_clips: bool) -> None:
        for name, key, default in (("num_frames", "frames", 163), ("max_height", "height", 480)):
            self.copy(name, f"data.{key}", count, default)
        self.copy("max_width", "data.width", count, 848)
        fps = self.copy("train_fps", "data.fps", number, 30.0)
        self.require("training_cfg_rate", number, 0.0, "captions are dropped in training, by flow.caption_dropout")
        self.require("do_temporal_sample", switch, False, "a clip is taken from its start")
        self.require("drop_short_ratio", number, 1.0, "every clip that is too short is skipped")
        lengths = self.take("video_length_tolerance_range", number, 2.0) * self.take("speed_factor", number, 1.0)
        if has_clips and fps > 0:
            seconds = lengths * self.settings["data.frames"] / fps
            why = f"a clip of over {seconds:.3g} seconds is taken from its start, where FastVideo skips it"
            self.note("video_length_tolerance_range", why)
