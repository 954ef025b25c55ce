"""Writes internal/quant/testdata/gguf-py.json: gguf-py's table of types, and its decoding of random blocks.

Run from the root of the repository, with gguf and numpy installed.
"""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

# Where each block type keeps its half-precision scales.
HALVES = {"Q8_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
# Zeros, the smallest and largest subnormal, the smallest normal, and the largest finite halves.
EDGES = [0x0000, 0x8000, 0x0001, 0x83FF, 0x0400, 0x7BFF, 0xFBFF]


def decode(blocks: Any, name: str) -> bytes:
    """Returns the values as little-endian float32, with one form of NaN, since processors differ in its payload."""
    values = gguf.quants.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name]).astype("<f4")
    return np.where(np.isnan(values), np.float32(np.nan), values).astype("<f4").tobytes()


def random_blocks(name: str, random: Any) -> Any:
    """Returns blocks of random bits, and of all zeros and all ones, with finite scales."""
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    blocks = random.integers(0, 256, (40, size), dtype=np.uint8)
    blocks[-2], blocks[-1] = 0, 255
    for at in HALVES.get(name, []):
        halves = random.integers(1, 0x7C00, len(blocks)) | random.integers(0, 2, len(blocks)) << 15
        halves[: len(EDGES)] = random.permutation(EDGES)
        blocks[:, at], blocks[:, at + 1] = halves & 255, halves >> 8
    return blocks


def main() -> None:
    random = np.random.default_rng(1)
    types = [
        {"id": kind.value, "name": kind.name, "values": values, "bytes": size}
        for kind, (values, size) in gguf.GGML_QUANT_SIZES.items()
    ]
    every_pair = np.arange(1 << 16, dtype="<u2").view(np.uint8)
    decoded = {name: {"sha256": hashlib.sha256(decode(every_pair, name)).hexdigest()} for name in ("F16", "BF16")}
    for name in ["F32", *HALVES]:
        blocks = random_blocks(name, random)
        decoded[name] = {
            "blocks": base64.b64encode(blocks.tobytes()).decode(),
            "sha256": hashlib.sha256(decode(blocks, name)).hexdigest(),
        }
    text = json.dumps({"types": types, "decoded": decoded}, indent=1)
    Path("internal/quant/testdata/gguf-py.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
