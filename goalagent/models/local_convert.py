"""Turning a SmolLM2 checkpoint (safetensors) into the 8-bit GGUF file that llama.cpp runs."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from goalagent.base.errors import InvalidValueError

NEEDS_GGUF = "it has no GGUF file, and only SmolLM2 loads from safetensors; name a GGUF build of it"
_QUANTISED = gguf.GGMLQuantizationType.Q8_0
_SMOLLM_SPLIT = ["Digits", "ByteLevel"]


def check_convertible(folder: Path) -> None:
    """Raise `InvalidValueError` unless the model is of the one layout that `convert` is known to get right."""
    config, tokenizer = _read(folder, "config"), _read(folder, "tokenizer")
    split = [step["type"] for step in (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])]
    extras = any(config.get(key) for key in ("rope_scaling", "attention_bias", "mlp_bias", "quantization_config"))
    if config.get("model_type") != "llama" or split != _SMOLLM_SPLIT or extras:
        raise InvalidValueError(NEEDS_GGUF)


def convert(folder: Path, target: Path, on_progress: Callable[[float], None]) -> None:
    """Write the checkpoint in `folder` to `target`. `on_progress` receives the fraction done."""
    config = _read(folder, "config")
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in _tensors(folder, on_progress):
        if count := heads.get(name.split(".")[-2]):
            # Rotary embedding pairs row i of a head with row i + half in the checkpoint, and neighbours in llama.cpp.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        new_name = str(names.get_name(name, try_suffixes=(".weight",)))
        if weights.ndim == 1:
            writer.add_tensor(new_name, weights)
        else:
            writer.add_tensor(new_name, gguf.quantize(weights, _QUANTISED), raw_dtype=_QUANTISED)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read(folder: Path, name: str) -> Any:
    return json.loads((folder / f"{name}.json").read_bytes())


def _tensors(folder: Path, on_progress: Callable[[float], None]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    with safe_open(folder / "model.safetensors", "numpy") as tensors:
        names = tensors.keys()
        for done, name in enumerate(names, 1):
            yield name, tensors.get_tensor(name).astype(np.float32)
            on_progress(done / len(names))


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _read(folder, "tokenizer")
    tokens = {id: (text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    rows = [tokens.get(id, (f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
