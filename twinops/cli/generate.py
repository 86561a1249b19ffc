"""`twinops generate`: continue prompts with a language model, printing as it goes, or make a clip of each."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option

from twinops.cli import options
from twinops.cli.options import parallel_option, video_option
from twinops.errors import UsageError
from twinops.terminal import say

if TYPE_CHECKING:
    from twinops.train.video.prompts import Prompt

if TYPE_CHECKING:
    from twinops.models import Completion
    from twinops.parity import Gate

_TEXT_PANEL = "Text"
_PROMPT_KEYS = ("prompt", "text", "caption", "cap")


def _text(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel=_TEXT_PANEL, **settings)


def generate(
    context: Context,
    model: Annotated[
        str, Option(help="A run, a checkpoint, a model folder, a single Wan file or a Hugging Face name.")
    ],
    prompt: Annotated[str | None, Option(help="The text to continue, or to make a clip of.")] = None,
    prompts: Annotated[Path | None, Option(help="A file of prompts, in place of --prompt.")] = None,
    tokens: Annotated[int | None, _text("The most tokens to add; 200 by default.", min=0)] = None,
    temperature: Annotated[float | None, _text("0.8 by default; 0 always takes the likeliest token.", min=0)] = None,
    top_k: Annotated[
        int | None, _text("Sample among this many tokens; 40 by default, or all with --top-p.", min=1)
    ] = None,
    top_p: Annotated[
        float | None, _text("Sample among the likeliest tokens that hold this share.", min=0, max=1)
    ] = None,
    stop: Annotated[list[str] | None, _text("End before this text. Give it again for another.")] = None,
    batch_size: Annotated[int | None, _text("How many prompts are decoded at a time; 64 by default.", min=1)] = None,
    dtype: Annotated[str | None, _text("fp32, bf16 or fp16. By default bf16 on a GPU, and fp32 on a CPU.")] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a JSON line for each prompt.", rich_help_panel=_TEXT_PANEL)
    ] = False,
    seed: Annotated[int, Option(min=0, max=2**64 - 1)] = 0,
    tokenizer: Annotated[str | None, _text("For a model folder that has none.")] = None,
    ops: Annotated[str | None, Option(help="By default fast on a GPU, and reference on a CPU.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    out: Annotated[Path | None, video_option("An .mp4 file, or a folder. By default, a new clip-N.mp4 here.")] = None,
    image: Annotated[Path | None, video_option("The first frame, for image-to-video: a picture or a clip.")] = None,
    negative_prompt: Annotated[str | None, video_option("What guidance steers away from.")] = None,
    steps: Annotated[int | None, video_option("Steps of the scheduler.")] = None,
    scheduler: Annotated[str | None, video_option("euler, unipc or dpm++. By default, the pipeline's.")] = None,
    timesteps: Annotated[str | None, video_option("A distilled model's steps, such as 1000,757,522.")] = None,
    guidance: Annotated[float | None, video_option("Classifier-free guidance; 1 for none.")] = None,
    guidance_2: Annotated[float | None, video_option("The low-noise expert's guidance, where there are two.")] = None,
    embedded_guidance: Annotated[float | None, video_option("The guidance scale, for a model that embeds one.")] = None,
    shift: Annotated[float | None, video_option("The flow shift.")] = None,
    frames: options.Frames = None,
    height: options.Height = None,
    width: options.Width = None,
    fps: options.Fps = None,
    attention: options.Attention = None,
    sparsity: options.Sparsity = None,
    window_frames: Annotated[int | None, video_option("The most latent frames that a causal block sees.")] = None,
    sink_frames: Annotated[int | None, video_option("How many of them are the clip's first.")] = None,
    weights: options.Weights = None,
    base: options.Base = None,
    lora: Annotated[
        list[str] | None, video_option("Add a LoRA file or run. Give it again for another.", metavar="FILE[:SCALE]")
    ] = None,
    lora_2: Annotated[
        list[str] | None, video_option("The same, for a low-noise expert.", metavar="FILE[:SCALE]")
    ] = None,
    other_expert: options.OtherExpert = None,
    offload_expert: Annotated[bool, video_option("Keep only one of two experts on the GPU at a time.")] = False,
    memory_budget: Annotated[
        str | None,
        video_option("Stream weights from the host to stay within this: GiB, free (default) or none.", metavar="GIB"),
    ] = None,
    frozen_weights: Annotated[
        Literal["bf16", "fp8"] | None, video_option("fp8 halves the blocks' weights, and rounds them.")
    ] = None,
    encoders: options.Encoders = None,
    offload_text_encoder: options.OffloadTextEncoder = False,
    tile_vae: options.TileVae = None,
    precision: Annotated[
        Literal["bf16", "fp8"] | None, video_option("fp8 runs the blocks' large matmuls in FP8.")
    ] = None,
    compile: Annotated[bool | None, video_option("Compile the blocks, and check them. By default on a GPU.")] = None,
    sequence_parallel: Annotated[
        int | None, parallel_option("Ranks that share each clip's tokens; by default all. Groups share the prompts.")
    ] = None,
) -> None:
    """Continue prompts, or make a clip of each. What is not given is as the model was trained."""
    from twinops.devices import pick_device
    from twinops.models.hub import locate
    from twinops.models.video.folders import is_diffusers_folder
    from twinops.models.video.single_file import is_single_file
    from twinops.ops import describe_idle
    from twinops.parity import Gate
    from twinops.train.config import FREE
    from twinops.train.language.loading import model_folder
    from twinops.train.parallel.layout import sampling_mesh
    from twinops.train.parallel.ranks import Ranks
    from twinops.train.reporting.clips import write_mp4
    from twinops.train.reporting.display import Display
    from twinops.train.step import offloading
    from twinops.train.video.adapters import parse_scaled
    from twinops.train.video.encoders import EncoderOptions
    from twinops.train.video.generating import as_expert_of, encoders_for, generate_clips, sampling_for
    from twinops.train.video.stored import StoredModel

    with Ranks.join().watched() as ranks:
        where, folder = pick_device(device), model_folder(locate(model))
        # On a CPU, compiling the ops takes longer than sampling on the references.
        choice = ops or ("fast" if where.type == "cuda" else "reference")
        gate = Gate(choice, where)
        texts = options.given({"--prompt": prompt, "--negative-prompt": negative_prompt, "--stop": "".join(stop or ())})
        for flag, text in texts.items():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise UsageError(f"{flag} has bytes that are not text in this terminal's encoding") from error
        if not (is_diffusers_folder(folder) or is_single_file(folder)):
            if not ranks.is_main:
                return None
            for_text: dict[str, Any] = {"tokens": tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
            for_text |= {"tokenizer": tokenizer, "stop": stop or None, "batch_size": batch_size, "dtype": dtype}
            for_text = options.given(for_text) | {"seed": seed, "as_json": as_json}
            unused = options.given_in(context, options.VIDEO_PANEL, options.PARALLEL_PANEL)
            return continue_text(folder, prompt, prompts, gate, where, video_flags=unused, **for_text)
        sampling: dict[str, Any] = {"frames": frames, "height": height, "width": width, "fps": fps, "shift": shift}
        sampling |= {"steps": steps, "timesteps": _numbers(timesteps), "negative_prompt": negative_prompt}
        sampling |= {"guidance": guidance, "guidance_2": guidance_2, "embedded_guidance": embedded_guidance}
        sampling["scheduler"] = scheduler
        window = {"window_frames": window_frames, "sink_frames": sink_frames}

        options.refuse(options.given_in(context, _TEXT_PANEL), "a language model")
        budget = FREE if memory_budget is None else _budget(memory_budget)
        if compile and ops is None and choice == "reference":
            raise UsageError("--compile needs the fast ops, and a CPU takes the references by default: add --ops fast")
        mesh = sampling_mesh(ranks, sequence_parallel, where)
        stored, say = StoredModel.open(model, folder), Display().say
        if memory_budget is not None and budget is not None and (offload_expert or not offloading.has_host(where)):
            say(f"--memory-budget has no effect {'with --offload-expert' if offload_expert else 'on a CPU'}")
        opened_encoders = encoders_for(
            stored, encoders, EncoderOptions(where, choice, offload=offload_text_encoder, tiled=bool(tile_vae))
        )
        stored = as_expert_of(stored, opened_encoders, other_expert)
        settings = sampling_for(stored, opened_encoders, options.given(sampling))
        if sparsity is not None and attention not in (None, "vsa"):
            raise UsageError(f"--sparsity is for VSA, and --attention is {attention}")
        chosen = options.given({"kind": attention or (None if sparsity is None else "vsa"), "sparsity": sparsity})
        if tile_vae and stored.description.attention.is_causal:
            raise UsageError("a causal model decodes one whole latent frame at a time: leave out --tile-vae")
        wanted = _prompts(prompt, prompts, image, stored.description.config)
        paths = ranks.on_main(lambda: _paths(out, len(wanted)))
        own, groups = mesh.data_group, mesh.layout.data_groups
        clips = generate_clips(
            stored,
            opened_encoders,
            wanted[own::groups],
            settings,
            gate,
            where,
            seed=seed,
            attention=chosen | options.given(window),
            ema=options.wants_ema(weights),
            base=base,
            say=say,
            sequence=mesh.sequence,
            compile=compile,
            fp8=precision == "fp8",
            other_expert=other_expert,
            loras=list(map(parse_scaled, lora or ())),
            loras_2=list(map(parse_scaled, lora_2 or ())),
            offload_expert=offload_expert,
            memory_budget=budget,
            fp8_weights=frozen_weights == "fp8",
        )
        for first in range(0, len(paths), groups):
            if first + own < len(paths) and (clip := next(clips)) is not None:
                write_mp4(paths[first + own], clip, settings.fps)
            ranks.barrier(patient=True)
            for path in paths[first : first + groups]:
                say(f"wrote {path}")
        for line in describe_idle(choice, where, gate.called_ops | opened_encoders.called_ops):
            say(line)


def _budget(text: str) -> float | str | None:
    """Read --memory-budget as `twinops train` does."""
    from twinops.train.config import LoopConfig
    from twinops.train.settings import override

    try:
        return override(LoopConfig(), {"memory_budget": text}).memory_budget
    except UsageError as error:
        raise UsageError(str(error).replace("memory_budget", "--memory-budget", 1)) from None


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError as error:
        raise UsageError(f"--timesteps takes numbers, such as 1000,757,522, not {text!r}") from error


def _prompts(prompt: str | None, prompts: Path | None, image: Path | None, config: Any) -> list["Prompt"]:
    from twinops.train.video.families import family_of
    from twinops.train.video.prompts import Prompt, read_prompts

    if (prompt is None) == (prompts is None):
        raise UsageError("give one of --prompt and --prompts")
    family = family_of(config)
    if image is not None and not (family.takes_image(config) or family.takes_clean_frame(config)):
        raise UsageError("--image is for an image-to-video model, and this one is text-to-video")
    given = [Prompt(prompt or "")] if prompts is None else read_prompts(prompts.expanduser())
    return [replace(one, image=one.image or (image and image.expanduser())) for one in given]


def _paths(out: Path | None, count: int) -> list[Path]:
    """Return a path for each clip. Only a file that `out` names is ever replaced."""
    out = Path() if out is None else out.expanduser()
    if out.is_dir() or not out.suffix:
        free = (path for n in itertools.count() if not (path := out / f"clip-{n}.mp4").exists())
        paths = list(itertools.islice(free, count))
    elif out.suffix.lower() != ".mp4":
        raise UsageError(f"--out {out} must end in .mp4, or be a folder")
    elif count > 1:
        raise UsageError(f"--out {out} is one file, and there are {count} prompts: give a folder")
    else:
        paths = [out]
    options.require_writable("--out", paths[0])
    return paths


def continue_text(
    folder: Path,
    prompt: str | None,
    prompts: Path | None,
    gate: "Gate",
    device: Any,
    *,
    seed: int,
    as_json: bool,
    video_flags: dict[str, Any],
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    batch_size: int = 64,
    dtype: str | None = None,
    tokenizer: str | None = None,
) -> None:
    import torch

    from twinops import models
    from twinops.devices import compute_dtype
    from twinops.ops import describe_idle
    from twinops.parity.check.plan import DTYPES
    from twinops.train.language.data import load_tokenizer, open_tokenizer
    from twinops.train.reporting.display import Display

    network = models.load(folder, gate.ops)
    options.refuse(video_flags, "a video model")
    if (prompt is None) == (prompts is None):
        raise UsageError("give --prompt, the text to continue, or else --prompts, a file of them")
    precision = compute_dtype(device.type) if dtype is None else DTYPES[options.chosen("dtype", [dtype], DTYPES)[0]]
    texts = [prompt or ""] if prompts is None else _read_prompts(prompts.expanduser())
    words = load_tokenizer(folder) if tokenizer is None else open_tokenizer(tokenizer)
    prompt_ids, display = list(map(words.encode, texts)), Display()
    network.to(device, precision if precision == torch.float32 else None)
    parts = models.Decoder(network, dtype=precision, batch_size=batch_size).stream(
        prompt_ids,
        max_new_tokens=tokens,
        temperature=temperature,
        top_k=top_k or (40 if top_p is None else None),
        top_p=1.0 if top_p is None else top_p,
        seed=seed,
        eos_id=words.eos_id,
        vocab_size=words.vocab_size,
        decode=words.decode,
        stop=stop,
    )
    with gate.admitting(ranges=True):
        text, count, is_first = "", 0, True
        for part in _in_order(parts):
            if as_json:
                text, count = text + part.text, count + len(part.ids)
                if part.finish:
                    record = {"prompt": texts[part.prompt], "text": text, "tokens": count, "finish": part.finish}
                    display.write(json.dumps(record) + "\n")
                    text, count = "", 0
            else:
                start = "\n" * bool(part.prompt) + words.decode(prompt_ids[part.prompt]) if is_first else ""
                display.write(start + part.text + "\n" * (is_first := part.finish is not None))
    for line in describe_idle(gate.choice, device, gate.called_ops):
        say(line, error=True)


def _in_order(parts: Iterable["Completion"]) -> Iterator["Completion"]:
    """Yield the parts of the earliest unfinished prompt at once, and keep the others until their turn."""
    waiting, turn = defaultdict[int, deque["Completion"]](deque), 0
    for part in parts:
        waiting[part.prompt].append(part)
        while waiting[turn]:
            yield (earliest := waiting[turn].popleft())
            turn += earliest.finish is not None


def _read_prompts(path: Path) -> list[str]:
    """Read a prompt file. Unlike a caption, a prompt keeps the white space at its ends: the model continues that."""
    from twinops.train.reporting.account import Account
    from twinops.train.video.prompts import NoHeader, encodable, note_unused, read_rows

    account, texts = Account(), []
    try:
        rows = read_rows(path, None, account)
    except NoHeader:
        raise UsageError(f"{path} has no header with a column named prompt") from None
    for number, row in enumerate(rows, start=1):
        text = next((row[key] for key in _PROMPT_KEYS if row.get(key)), None) if isinstance(row, dict) else row
        if not (isinstance(text, str) and text):
            raise UsageError(f'{path}, prompt {number} has no text: give a string, or a record with one as "prompt"')
        texts.append(encodable(text))
    if not texts:
        raise UsageError(f"{path} holds no prompts")
    note_unused(path, rows, account, _PROMPT_KEYS)  # such as a system prompt, or a row's own temperature
    for line in account.lines():
        say(line, error=True)
    return texts
