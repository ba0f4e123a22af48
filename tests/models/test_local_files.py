"""From a name to a file. The Hub is a stand-in that serves from a folder."""

import json

import pytest

from goalagent.base.errors import InvalidValueError

pytest.importorskip("xllamacpp", reason="the local extra is not installed")

from goalagent.models import local_files
from goalagent.models.local_files import find_model

BUILDS = ["m-f16.gguf", "m-q4_k_m.gguf", "m-q8_0.gguf", "mmproj-q4_k_m.gguf", "README.md"]
PARTS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Set `hub.files` to the repository's contents; `hub.fetched` lists the downloads."""

    class Hub:
        def __init__(self):
            self.files, self.fetched = dict.fromkeys(BUILDS + PARTS, ""), []

        def download(self, repository, file):
            self.fetched.append(file)
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(self.files[file])
            return str(tmp_path / file)

    hub = Hub()
    monkeypatch.setattr(local_files, "list_repo_files", lambda repository: list(hub.files))
    monkeypatch.setattr(local_files, "hf_hub_download", hub.download)
    monkeypatch.setattr(local_files, "snapshot_download", lambda repository, **options: str(tmp_path))
    return hub


@pytest.mark.parametrize(
    ("name", "files"), [("org/m", ["m-q4_k_m.gguf"]), ("org/m:Q8_0", ["m-q8_0.gguf"]), ("org/m:q6_k", PARTS)]
)
def test_only_the_chosen_build_is_fetched_and_only_once(hub, tmp_path, name, files):
    assert find_model(name) == tmp_path / files[0]
    hub.files = None  # Offline.
    assert find_model(name) == tmp_path / files[0]
    assert hub.fetched == files


def test_a_download_that_broke_off_is_finished(hub, tmp_path):
    hub.download("org/m", PARTS[0])
    find_model("org/m:Q6_K")
    assert (tmp_path / PARTS[1]).exists()


def test_an_unknown_quantisation_lists_the_choices(hub):
    with pytest.raises(InvalidValueError, match=r"m-f16\.gguf, m-q4_k_m\.gguf, m-q8_0\.gguf$"):
        find_model("org/m:Q4")


def test_other_checkpoints_are_refused_before_their_weights_are_fetched(hub):
    hub.files = dict.fromkeys(["tokenizer.json", "tokenizer_config.json", "model.safetensors"], "{}")
    hub.files["config.json"] = json.dumps({"model_type": "bert"})
    with pytest.raises(InvalidValueError, match="name a GGUF build"):
        find_model("org/m")
    assert "model.safetensors" not in hub.fetched


def test_a_path_that_is_not_there_or_holds_no_model_says_so(tmp_path):
    with pytest.raises(InvalidValueError, match="no such file or folder"):
        find_model(str(tmp_path / "missing.gguf"))
    with pytest.raises(InvalidValueError, match="no GGUF file"):
        find_model(str(tmp_path))
