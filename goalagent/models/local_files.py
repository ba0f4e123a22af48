"""Finding the GGUF file that a model's name stands for, with a download or a conversion the first time."""

import hashlib
import re
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from rich.console import Console
from rich.progress import Progress

from goalagent.base.errors import InvalidValueError, describe
from goalagent.base.home import home
from goalagent.base.text import one_line
from goalagent.models.local_convert import NEEDS_GGUF, check_convertible, convert

_WEIGHTS = "model.safetensors"
_CHECKPOINT = ("config.json", "tokenizer.json", "tokenizer_config.json", _WEIGHTS)
_PREFERRED = ("Q4_K_M", "Q8_0")
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_UNKNOWN = "there is no such file or folder, and the Hugging Face Hub offers no model of that name"


def find_model(name: str) -> Path:
    """The GGUF file for a path or a Hub name. Raises `InvalidValueError`."""
    try:
        path = Path(name).expanduser()
        if path.is_file():
            return path.absolute()
        source, _, variant = (name, "", "") if path.is_dir() else name.partition(":")
        folder = Path(source).expanduser()
        if not folder.is_dir():
            folder = _fetch(source, variant)
        files = _choose(_listing(folder), variant)
        return _converted(folder) if _WEIGHTS in files else (folder / files[0]).absolute()
    # The Hub client and the file readers share no base class, and to the user all their failures are of one kind.
    except Exception as error:
        raise InvalidValueError(f"cannot load local:{name}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    if isinstance(error, HFValidationError):
        return _UNKNOWN
    if isinstance(error, HfHubHTTPError) and (status := error.response.status_code) in (401, 403, 404):
        return f"{_UNKNOWN} (HTTP {status}); check the spelling, or set HF_TOKEN if the model is private or gated"
    from_network = type(error).__module__.startswith("httpx")
    return ("the download failed: " if from_network else "") + one_line(describe(error), 300)


def _listing(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for pattern in ("*", "*/*.gguf") for file in folder.glob(pattern)]


def _choose(files: Collection[str], variant: str) -> list[str]:
    """The files that make up the model: a GGUF file with all its parts, or else a checkpoint."""
    builds = sorted(
        file
        for file in files
        if file.endswith(".gguf") and "mmproj" not in file and not ((part := _PART.search(file)) and int(part[1]) > 1)
    )
    if not builds:
        if variant or not all(file in files for file in _CHECKPOINT):
            raise InvalidValueError(NEEDS_GGUF)
        return list(_CHECKPOINT)
    for wanted in [variant] if variant else [*_PREFERRED, *([builds[0]] if len(builds) == 1 else [])]:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.IGNORECASE)
        if first := min(filter(word.search, builds), key=len, default=None):
            count = int(part[2]) if (part := _PART.search(first)) else 1
            return [_PART.sub(rf"-{number:05}-of-\2.gguf", first) for number in range(1, count + 1)]
    raise InvalidValueError(f"add ':' and the quantisation of one of its files: {', '.join(builds)}")


def _fetch(repository: str, variant: str) -> Path:
    # What is already downloaded is used without asking the Hub, so that it starts at once and works offline.
    with suppress(LocalEntryNotFoundError, InvalidValueError):
        folder = Path(snapshot_download(repository, local_files_only=True))
        if all((folder / file).exists() for file in _choose(_listing(folder), variant)):
            return folder
    files = _choose(list_repo_files(repository), variant)
    # The Hub client draws its progress bars only on a terminal.
    print(f"Downloading {repository} (once)", file=sys.stderr)
    for file in files:
        if file == _WEIGHTS:
            check_convertible(folder)  # Before gigabytes are fetched in vain.
        folder = Path(hf_hub_download(repository, file)).parents[file.count("/")]
    return folder


def _converted(folder: Path) -> Path:
    sources = [(folder / file).resolve() for file in _CHECKPOINT]
    stamp = [(str(source), source.stat().st_size, source.stat().st_mtime_ns) for source in sources]
    target = home() / "models" / f"{hashlib.sha256(repr(stamp).encode()).hexdigest()[:16]}-q8_0.gguf"
    if not target.exists():
        check_convertible(folder)
        target.parent.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=target.parent) as scratch,
            Progress(console=Console(stderr=True), redirect_stdout=False) as progress,
        ):
            bar = progress.add_task("Quantising the model (once)", total=1)
            partial = Path(scratch, target.name)
            convert(folder, partial, lambda done: progress.update(bar, completed=done))
            partial.replace(target)
    return target
