"""Where goalagent keeps its state."""

import os
from pathlib import Path


def home() -> Path:
    """`GOALAGENT_HOME`, or else a folder in the user's data folder. It is created for its owner alone."""
    from platformdirs import user_data_path

    folder = Path(os.environ.get("GOALAGENT_HOME") or user_data_path("goalagent")).expanduser().absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
