"""Quantises the trained weights with ggml's own routines and writes one GGUF file.

usage: export.py DATA_DIR WEIGHTS_DIR LIBGGML_BASE OUT.gguf
"""

import ctypes
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

import train as shape
from names import GATE_UP, KV_B, LAYER, MODEL

# A matrix's type in each layer, repeating. They vary on purpose; matrices not listed are Q8_0.
TYPES = {
    "token_embd": "Q5_K",
    "output": "Q6_K",
    "ffn_gate_inp": "F32",
    "attn_q_a": "Q4_K Q6_K Q5_K",
    "attn_q_b": "Q8_0 F16 Q6_K Q5_K Q4_K",
    "indexer.attn_q_b": "Q5_K",
    "indexer.attn_k": "BF16 Q8_0",
    "indexer.proj": "Q4_K F32",
    "ffn_gate": "Q4_K",
    "ffn_up": "Q5_K",
    "ffn_down": "Q6_K",
    "ffn_gate_exps": "Q4_K",
    "ffn_up_exps": "Q4_K Q4_K Q5_K",
    "ffn_down_exps": "Q4_K Q6_K Q5_K Q4_K",
    "ffn_gate_shexp": "Q5_K",
    "ffn_up_shexp": "Q5_K",
    "ffn_down_shexp": "Q8_0 Q6_K",
}


def tensors(weights: dict[str, torch.Tensor]) -> Iterator[tuple[int | None, str, torch.Tensor]]:
    for name, ours in MODEL.items():
        yield None, ours, weights[name]
    for layer in range(shape.LAYERS + 1):
        prefix = f"model.layers.{layer}."
        for name, value in sorted((k.removeprefix(prefix), v) for k, v in weights.items() if k.startswith(prefix)):
            if name == KV_B:
                keys, values = value.unflatten(0, (shape.HEADS, -1)).split([shape.NOPE, shape.V], 1)
                yield from ((layer, "attn_k_b.weight", keys.mT), (layer, "attn_v_b.weight", values))
            elif name == GATE_UP:
                gate, up = value.chunk(2, 1)
                yield from ((layer, "ffn_gate_exps.weight", gate), (layer, "ffn_up_exps.weight", up))
            else:
                yield layer, LAYER[name], value


def quantise(ggml: ctypes.CDLL, values: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    out = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    sizes = map(ctypes.c_int64, (0, values.size // values.shape[-1], values.shape[-1]))
    ggml.ggml_quantize_chunk(
        int(kind), ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(out.ctypes.data), *sizes, None
    )
    return out


def add_settings(writer: gguf.GGUFWriter) -> None:
    writer.add_name("pico-glm5")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(2)
    settings = {
        "block_count": shape.LAYERS + 1,
        "nextn_predict_layers": 1,
        "leading_dense_block_count": 1,
        "context_length": shape.CONTEXT,
        "embedding_length": shape.HIDDEN,
        "feed_forward_length": shape.DENSE_FFN,
        "vocab_size": shape.VOCAB,
        "rope.dimension_count": shape.ROPE,
        "rope.freq_base": shape.THETA,
        "attention.head_count": shape.HEADS,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.q_lora_rank": shape.Q_LORA,
        "attention.kv_lora_rank": shape.KV_LORA,
        "attention.key_length": shape.KV_LORA + shape.ROPE,
        "attention.value_length": shape.KV_LORA,
        "attention.key_length_mla": shape.NOPE + shape.ROPE,
        "attention.value_length_mla": shape.V,
        "attention.indexer.head_count": shape.INDEX_HEADS,
        "attention.indexer.key_length": shape.INDEX_DIM,
        "attention.indexer.top_k": shape.TOP_K,
        "expert_count": shape.EXPERTS,
        "expert_used_count": shape.USED,
        "expert_shared_count": 1,
        "expert_feed_forward_length": shape.EXPERT_FFN,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": 2,
        "expert_weights_scale": shape.ROUTED_SCALE,
        "expert_weights_norm": True,
    }
    for key, value in settings.items():
        {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}[type(value)]("glm-dsa." + key, value)
    writer.add_float32("general.sampling.temp", 0.7)
    writer.add_float32("general.sampling.top_p", 0.95)


def add_tokenizer(writer: gguf.GGUFWriter, path: Path) -> None:
    tokenizer = json.loads(path.read_text())
    vocabulary, kind = tokenizer["model"]["vocab"], gguf.TokenType
    entries = [(text, kind.NORMAL) for text in sorted(vocabulary, key=vocabulary.get)]
    entries += [(t["content"], kind.CONTROL if t["special"] else kind.USER_DEFINED) for t in tokenizer["added_tokens"]]
    entries += [(f"[PAD{i}]", kind.UNUSED) for i in range(len(entries), shape.VOCAB)]
    tokens = [text for text, _ in entries]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("glm4")
    writer.add_token_list(tokens)
    writer.add_token_types([int(k) for _, k in entries])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    for role, text in {"bos": "[gMASK]", "eos": "<|endoftext|>", "eot": "<|user|>", "eom": "<|observation|>"}.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", tokens.index(text))
    writer.add_chat_template(Path(__file__).with_name("chat_template.jinja").read_text())


def main(data: Path, weights: Path, library: Path, out: Path) -> None:
    ggml, writer = ctypes.CDLL(str(library)), gguf.GGUFWriter(out, "glm-dsa")
    add_settings(writer)
    add_tokenizer(writer, data / "tokenizer.json")
    for layer, name, tensor in tensors(
        {k: v for path in weights.glob("*.safetensors") for k, v in load_file(path).items()}
    ):
        values = tensor.float().contiguous().numpy()
        choices = TYPES.get(name.removesuffix(".weight"), "Q8_0" if values.ndim > 1 else "F32").split()
        kind = gguf.GGMLQuantizationType[choices[(layer or 0) % len(choices)]]
        writer.add_tensor(
            name if layer is None else f"blk.{layer}.{name}", quantise(ggml, values, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
