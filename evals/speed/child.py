"""`python -m evals.speed.child MODULE:FUNCTION FOLDER JSON` calls the function and saves its figures in FOLDER."""

import json
import resource
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    module, name = sys.argv[1].split(":")
    folder = Path(sys.argv[2])
    figures = getattr(import_module(f"evals.speed.{module}"), name)(folder, **json.loads(sys.argv[3]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    (folder / "figures.json").write_text(json.dumps(figures | {"peak_bytes": peak}))
