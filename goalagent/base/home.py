"""Where goalagent keeps its state."""

import os
from pathlib import Path

from goalagent.base.errors import StoreError


def home() -> Path:
    """`GOALAGENT_HOME`, or else a folder in the user's data folder. It is created for its owner alone."""
    from platformdirs import user_data_path

    folder = Path(os.environ.get("GOALAGENT_HOME") or user_data_path("goalagent")).expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"{folder} cannot be made a folder ({error.strerror}); set GOALAGENT_HOME to one") from error
    return folder
