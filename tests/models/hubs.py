"""A stand-in for the Hugging Face hub, whose repositories are local folders."""

import hashlib
import shutil
from pathlib import Path

from huggingface_hub.utils import filter_repo_objects


class Hub:
    def __init__(self, root, monkeypatch):
        self.root, self.commits, self.revisions = root, {}, {}
        monkeypatch.setattr("huggingface_hub.snapshot_download", self.snapshot_download)

    def push(self, repository, folder, revision="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = Path(shutil.copytree(folder, self.root / "commits" / commit))
        self.revisions |= {(repository, revision): commit, (repository, commit): commit}
        return commit

    def snapshot_download(self, repository, *, revision, allow_patterns):
        commit = self.revisions[repository, revision or "main"]
        source, snapshot = self.commits[commit], self.root / "snapshots" / commit
        names = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            if not (snapshot / name).exists():
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, snapshot / name)
        return str(snapshot)
