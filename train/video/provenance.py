"""Notice when the clips that a folder was prepared from have changed since."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.train.reporting.account import Account
from twinops.train.video.clips import find_clips
from twinops.train.video.cutting import clip_of
from twinops.train.video.fingerprints import checksums
from twinops.train.video.latents import Row
from twinops.train.video.manifest import MANIFEST, new_folder, prepare_command, source_of

COMPARED_BYTES = 2**28  # the most of the clips' files that is read to compare them; past that, dates must do


def differences(folder: Path, manifest: Mapping[str, Any], rows: Sequence[Row]) -> Iterator[str]:
    """Yield lines that say how the clips differ from what was prepared, if they are still where they were."""
    if not (manifest["source"] and (raw := Path(manifest["source"])).exists()):
        return
    account, sources = Account(), {clip_of(name): source for name, source in manifest["samples"].items()}
    captions, trigger = {clip_of(row.id): row.caption for row in rows}, manifest["settings"].get("trigger", "")
    try:
        found = find_clips(raw, captions=manifest["captions"], kind=manifest["source_format"] or None, trigger=trigger)
        usable = {clip.name: clip for clip in found if clip.problem is None}
        files = {clip.path: clip.path.stat() for name, clip in usable.items() if clip.path and name in sources}
        prepared_at, budget, compared = (folder / MANIFEST).stat().st_mtime, COMPARED_BYTES, []
        for path in sorted(files, key=lambda path: -files[path].st_ctime):  # the likeliest to have changed first
            if files[path].st_size <= budget:
                budget -= files[path].st_size
                compared.append(path)
        contents = dict(zip(compared, checksums(compared, reader=-1), strict=True))
    except (UsageError, OSError) as error:
        yield f"note: {folder} may differ from {raw}, which it was made from: {error}"
        return
    for name, source in sources.items():
        if (clip := usable.get(name)) is None:
            account.noticed("sample", "whose clip or caption is gone", name)
        elif clip.caption != captions.get(name, clip.caption):
            account.noticed("caption", "changed since", name)
        elif clip.path in contents:
            account.noticed(
                "clip", "changed since", name, source != source_of(replace(clip, content=contents[clip.path]))
            )
        elif clip.path and files[clip.path].st_ctime > prepared_at:
            account.noticed("clip", "with a new date, and too much to compare", name)
    is_stale, left_out = any(account.lines()), set(manifest["left_out"])
    for name in usable:
        account.noticed("sample", "added since", name, name not in sources and name not in left_out)
    if lines := list(account.lines()):
        yield f"note: {folder} differs from {raw}, which it was made from, and is used as it is"
        yield from lines
        command = prepare_command(manifest, new_folder(folder) if is_stale else folder)
        yield f"note: to train on the present clips, run {command}, and start a new run on that"
