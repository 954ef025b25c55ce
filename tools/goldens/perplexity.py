"""Writes the perplexity that llama.cpp finds for a text under pico-glm5, for the tests of cmd/lucid.

usage: perplexity.py LLAMA_PERPLEXITY PICO_FIRST_PART cmd/lucid/testdata

llama.cpp runs glm-dsa with dense attention, so the context stays within the 256 positions that the indexer keeps.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

CONTEXT = 128


def main(program: str, model: str, folder: Path) -> None:
    command = [program, "-m", model, "-f", str(folder / "story.txt"), "-c", str(CONTEXT), "-b", str(CONTEXT), "-t", "1"]
    log = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    chunks = re.search(r"over (\d+) chunks", log)
    estimate = re.search(r"Final estimate: PPL = ([\d.]+) \+/- ([\d.]+)", log)
    if not chunks or not estimate:
        sys.exit(f"no result in:\n{log}")
    result = {
        "perplexity": float(estimate[1]),
        "standard_error": float(estimate[2]),
        "ctx": CONTEXT,
        "chunks": int(chunks[1]),
    }
    (folder / "story.json").write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
