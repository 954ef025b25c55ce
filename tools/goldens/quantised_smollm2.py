"""Compares lucid's perplexity with llama.cpp's on SmolLM2-135M in each block type, and prints a table.

usage: quantised_smollm2.py LLAMA_BIN CONVERT_HF_TO_GGUF LUCID TEXT FOLDER

llama.cpp's tools make the files and their figures, which are kept in FOLDER (3 GB) for the next run. Most of the
model's rows have 576 values, so a type with blocks of 256 goes into ffn_down alone, and the rest is Q8_0. The exit
status is 1 if any two figures differ by more than 1%.
"""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = [
    *["Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q5_K", "Q4_1", "Q4_0", "Q4_K", "IQ4_NL", "NVFP4", "MXFP4", "IQ4_XS", "Q3_K"],
    *["IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "TQ1_0", "IQ1_S"],
]
HIDDEN = 576
CONTEXT = "512"
TOLERANCE = 0.01


def run(*command: str | Path) -> str:
    result = subprocess.run(command, check=False, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout or result.stderr


@dataclass
class Llama:
    """Runs llama.cpp's tools, each only if its result is not in the folder yet."""

    programs: Path
    converter: Path
    text: Path
    folder: Path

    def original(self) -> Path:
        path = self.folder / "F16.gguf"
        if not path.exists():
            source = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            run(sys.executable, self.converter, source, "--outtype", "f16", "--outfile", self.partial())
            self.partial().rename(path)
        return path

    def importance(self) -> Path:
        path = self.folder / "importance.gguf"
        if not path.exists():
            options = ["-c", CONTEXT, "--chunks", "2", "--no-ppl", "-t", "1"]
            run(self.programs / "llama-imatrix", "-m", self.original(), "-f", self.text, "-o", path, *options)
        return path

    def quantised(self, kind: str) -> Path:
        path = self.folder / f"{kind}.gguf"
        if not path.exists():
            block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
            options = ["--imatrix", str(self.importance()), "--tensor-type", f"ffn_down={kind}"]
            if HIDDEN % block == 0:
                options += ["--tensor-type", f"blk={kind}"]
                if kind != "NVFP4":  # llama.cpp cannot run a tied head of that type.
                    options += ["--token-embedding-type", kind]
            run(self.programs / "llama-quantize", *options, self.original(), self.partial(), "Q8_0", "1")
            self.partial().rename(path)
        return path

    def perplexity(self, kind: str) -> float:
        path = self.folder / f"{kind}.{self.text.name}.log"
        if not path.exists():
            options = ["-f", str(self.text), "-c", CONTEXT, "-b", CONTEXT, "-t", "1", "--no-warmup"]
            run(self.programs / "llama-perplexity", "-m", self.quantised(kind), *options, "--log-file", self.partial())
            self.partial().rename(path)
        estimate = re.search(r"Final estimate: PPL = ([\d.]+)", path.read_text(errors="replace"))
        if not estimate:
            sys.exit(f"no result in {path}")
        return float(estimate[1])

    def partial(self) -> Path:
        return self.folder / "partial"


def main(llama: Llama, lucid: str) -> None:
    llama.folder.mkdir(parents=True, exist_ok=True)
    expected = {kind: llama.perplexity(kind) for kind in TYPES}
    print("| Type | Tensors | llama.cpp | lucid | Difference |\n|---|---|---|---|---|")
    failed = []
    for kind, want in expected.items():
        model = llama.quantised(kind)
        count = sum(tensor["type"] == kind for tensor in json.loads(run(lucid, "inspect", model, "--json"))["tensors"])
        report = run(lucid, "perplexity", model, llama.text, "--ctx", CONTEXT, "--device", "cpu", "-t", "1", "--json")
        got = json.loads(report)["perplexity"]
        print(f"| {kind} | {count} | {want:,.3f} | {got:,.3f} | {got / want - 1:+.2%} |", flush=True)
        if count == 0 or not abs(got / want - 1) <= TOLERANCE:
            failed.append(kind)
    if failed:
        sys.exit(f"missing from its file, or more than {TOLERANCE:.0%} apart: {', '.join(failed)}")


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(Llama(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[4]), Path(sys.argv[5])), sys.argv[3])
