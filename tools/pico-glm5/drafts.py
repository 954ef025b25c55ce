"""Writes what the training code's MTP layer predicts on the first score case, for lucid's tests of drafts.

usage: drafts.py MODEL_DIR EXPECTED_JSON OUTPUT_JSON
"""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor

from load import load_with_mtp
from train import LAYERS, ROPE, THETA

EVERY = 8


def main(folder: Path, expected: Path, output: Path) -> None:
    ids = torch.tensor(json.loads(expected.read_text())["scores"][0]["ids"])
    model = load_with_mtp(folder)
    weights = {name: value.clone() for name, value in model.state_dict().items() if "correction_bias" in name}

    def layer(index: int, x: Tensor) -> Tensor:
        model.load_state_dict(weights, strict=False)  # a pass nudges the routers' biases, as training wants
        phase = torch.arange(len(x))[:, None] * THETA ** -(torch.arange(0, ROPE, 2) / ROPE)
        visible = torch.ones(1, len(x), len(x), dtype=torch.bool).tril()
        return model.layers[index](x[None], (phase.cos(), phase.sin()), visible, False)[0][0]

    def draft(states: Tensor) -> Tensor:
        """The states that the MTP layer makes from those of positions 0 onwards, and the tokens that follow them."""
        mtp = model.layers[LAYERS]
        joined = torch.cat([mtp.enorm(model.embed_tokens(ids[1 : len(states) + 1])), mtp.hnorm(states)], -1)
        return mtp.shared_head.norm(layer(LAYERS, mtp.eh_proj(joined)))

    def logprob(state: Tensor, position: int) -> float:
        return round(model.lm_head(state).log_softmax(-1)[ids[position]].item(), 4)

    x = model.embed_tokens(ids[:-2])
    for index in range(LAYERS):
        x = layer(index, x)
    trunk = model.norm(x)
    first = draft(trunk)
    second = [
        logprob(draft(torch.cat([trunk[: p + 1], first[p : p + 1]]))[-1], p + 3)
        for p in range(EVERY - 1, len(ids) - 3, EVERY)
    ]
    result = {"first": [logprob(state, p + 2) for p, state in enumerate(first)], "every": EVERY, "second": second}
    output.write_text(json.dumps(result, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
