"""Opens pico-glm5's GGUF parts as a float32 transformers model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM, PreTrainedTokenizerFast

import train as shape
from names import GATE_UP, KV_B, LAYER, MODEL

HERE = Path(__file__).parent


def load_tokenizer() -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_file=str(HERE / "tokenizer.json"), chat_template=(HERE / "chat_template.jinja").read_text()
    )


def read_weights(folder: Path, names: Iterable[str]) -> dict[str, torch.Tensor]:
    stored = {
        t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type))
        for path in folder.glob("*.gguf")
        for t in gguf.GGUFReader(path).tensors
    }

    def weight(name: str) -> torch.Tensor:
        if name in MODEL:
            return stored[MODEL[name]]
        layer, rest = name.removeprefix("model.layers.").split(".", 1)
        if rest == KV_B:
            return torch.cat(
                [stored[f"blk.{layer}.attn_k_b.weight"].mT, stored[f"blk.{layer}.attn_v_b.weight"]], 1
            ).flatten(0, 1)
        if rest == GATE_UP:
            return torch.cat([stored[f"blk.{layer}.ffn_{part}_exps.weight"] for part in ("gate", "up")], 1)
        return stored[f"blk.{layer}.{LAYER[rest]}"]

    return {name: weight(name) for name in names}


def load_with_mtp(folder: Path) -> shape.Model:
    """The training code's model: transformers has no MTP layer."""
    model = shape.Model().requires_grad_(False)
    names = {name if name.startswith("lm_head") else "model." + name: name for name in model.state_dict()}
    model.load_state_dict({names[name]: value for name, value in read_weights(folder, names).items()})
    return model


def load_model(folder: Path, **overrides: Any) -> GlmMoeDsaForCausalLM:
    settings = {
        "vocab_size": shape.VOCAB,
        "hidden_size": shape.HIDDEN,
        "num_hidden_layers": shape.LAYERS,
        "first_k_dense_replace": 1,
        "num_attention_heads": shape.HEADS,
        "num_key_value_heads": shape.HEADS,
        "q_lora_rank": shape.Q_LORA,
        "kv_lora_rank": shape.KV_LORA,
        "qk_nope_head_dim": shape.NOPE,
        "qk_rope_head_dim": shape.ROPE,
        "v_head_dim": shape.V,
        "index_n_heads": shape.INDEX_HEADS,
        "index_head_dim": shape.INDEX_DIM,
        "index_topk": shape.TOP_K,
        "intermediate_size": shape.DENSE_FFN,
        "moe_intermediate_size": shape.EXPERT_FFN,
        "n_routed_experts": shape.EXPERTS,
        "num_experts_per_tok": shape.USED,
        "routed_scaling_factor": shape.ROUTED_SCALE,
        "max_position_embeddings": shape.CONTEXT,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.THETA},
    }
    model = GlmMoeDsaForCausalLM(GlmMoeDsaConfig(**settings | overrides)).eval().requires_grad_(False)
    model.load_state_dict(read_weights(folder, model.state_dict()))
    for layer in model.model.layers:  # transformers fixes these two at 1e-6; serving engines take the file's value.
        layer.self_attn.q_a_layernorm.variance_epsilon = layer.self_attn.kv_a_layernorm.variance_epsilon = 1e-5
    return model
