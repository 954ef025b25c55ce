"""Writes internal/quant/testdata/gguf-py.json: gguf-py's table of types, and its decoding of random blocks.

Also writes internal/quant/grids/: the tables that some types' codes index, as gguf-py has them from ggml.
Run from the root of the repository, with gguf, numpy and torch installed.
"""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

# Where each block type keeps its half-precision scales.
HALVES = {
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "TQ1_0": [52],
    **{name: [0] for name in ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS")},
    **{name: [0] for name in ("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    **{name: [] for name in ("IQ1_M", "MXFP4", "NVFP4")},
}
# How many scales of one byte open a block. They take every value.
BYTE_SCALES = {"MXFP4": 1, "NVFP4": 4}
# Zeros, the smallest and largest subnormal, the smallest normal, and the largest finite halves.
EDGES = [0x0000, 0x8000, 0x0001, 0x83FF, 0x0400, 0x7BFF, 0xFBFF]


def decode(blocks: Any, name: str) -> Any:
    return gguf.quants.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name]).astype("<f4")


def digest(values: Any) -> str:
    """Hashes the values as little-endian float32, with one form of NaN, since processors differ in its payload."""
    return hashlib.sha256(np.where(np.isnan(values), np.float32(np.nan), values).astype("<f4").tobytes()).hexdigest()


def record(blocks: Any, values: Any) -> dict[str, str]:
    return {"blocks": base64.b64encode(blocks.tobytes()).decode(), "sha256": digest(values)}


def random_blocks(name: str, random: Any) -> Any:
    """Returns blocks of random bits, and of all zeros and all ones, with finite scales."""
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    scales = BYTE_SCALES.get(name, 0)
    blocks = random.integers(0, 256, (2 + 256 // scales if scales else 40, size), dtype=np.uint8)
    blocks[-2], blocks[-1] = 0, 255
    if scales:
        blocks[:-2, :scales] = np.arange(256).reshape(-1, scales)
    for at in HALVES.get(name, []):
        halves = random.integers(1, 0x7C00, len(blocks)) | random.integers(0, 2, len(blocks)) << 15
        halves[: len(EDGES)] = random.permutation(EDGES)
        blocks[:, at], blocks[:, at + 1] = halves & 255, halves >> 8
    return blocks


def scaled(codes: Any, values: Any, random: Any) -> dict[str, str]:
    """Records one of lucid's own types, whose blocks are a float32 scale and then the codes of 128 values."""
    values = values.reshape(-1, 128)
    scales = random.normal(0, 0.01, (len(values), 1)).astype("<f4")
    return record(np.hstack([scales.view(np.uint8), codes.reshape(len(values), -1)]), values * scales)


def write_grids() -> None:
    folder = Path("internal/quant/grids")
    folder.mkdir(exist_ok=True)
    for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "MXFP4"):
        kind = getattr(gguf.quants, name)
        kind.init_grid()
        table = kind.kvalues if kind.grid is None else kind.grid
        (folder / f"{name}.bin").write_bytes(np.array(table).astype(np.int8).tobytes())


def main() -> None:
    write_grids()
    np.seterr(over="ignore", invalid="ignore")
    random = np.random.default_rng(1)
    types = [
        {"id": kind.value, "name": kind.name, "values": values, "bytes": size}
        for kind, (values, size) in gguf.GGML_QUANT_SIZES.items()
    ]
    every_pair = np.arange(1 << 16, dtype="<u2").view(np.uint8)
    decoded = {name: {"sha256": digest(decode(every_pair, name))} for name in ("F16", "BF16")}
    for name in ["F32", *HALVES]:
        blocks = random_blocks(name, random)
        decoded[name] = record(blocks, decode(blocks, name))
    every_byte = random.permutation(256).astype(np.uint8)
    decoded["FP8"] = scaled(every_byte, torch.from_numpy(every_byte).view(torch.float8_e4m3fn).float().numpy(), random)
    blocks = random_blocks("NVFP4", random)
    decoded["ScaledNVFP4"] = scaled(blocks, decode(blocks, "NVFP4"), random)
    text = json.dumps({"types": types, "decoded": decoded}, indent=1)
    Path("internal/quant/testdata/gguf-py.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
