"""The program that holds a model: llama.cpp's server, until its standard input closes.

It reads one line of settings, and answers with the address that it listens on. It imports nothing of goalagent.
"""

import json
import os
import sys
import threading


def main() -> None:
    import xllamacpp

    settings = json.loads(sys.stdin.readline())

    def end_with_parent() -> None:
        sys.stdin.read()
        os._exit(0)

    watcher = threading.Thread(target=end_with_parent, daemon=True)
    watcher.start()

    params = xllamacpp.CommonParams()
    params.model.path = settings["path"]
    params.model_alias = {"local"}  # The model's name is public on the port, and would otherwise be its path.
    params.n_ctx = settings["context_window"]
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [settings["key"]]
    params.ui = params.endpoint_slots = params.warmup = False
    params.n_parallel = 1
    params.n_batch = params.n_ubatch = 128  # A cancellation is noticed between batches.
    params.cache_ram_mib = 2048  # Keeps a conversation's prefix while a judge or another goal has the model.
    params.verbosity = 1  # Errors only.
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    watcher.join()


if __name__ == "__main__":
    main()
