"""Writes what Hugging Face's tokenizers makes of awkward texts, for the tests of internal/tokenizer.

usage: bpe.py tools/pico-glm5/tokenizer.json internal/tokenizer/testdata

Besides pico-glm5 and SmolLM2 it uses a small vocabulary of its own under each family's rules. That one is trained on
the texts without splitting them, so its merges cross every boundary and a wrong split gives wrong ids.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXTS = [
    "",
    "The ferry left before dawn; nobody'd admit it wasn't theirs. They'll say: \"We're late!\"",
    "I'M SURE HE'LL, SHE'D, THEY'VE, it's, 'tis, o'clock, 'sup, it'ſa ''s ' s 'r 'll'll",
    "def f(x):\n\tif x >= 10:\n        return {'a': [1, 22, 333]}  # note\r\n\r\n}\n\n\n    pass\n",
    "1 12 123 1234 1234567 3.14159 1,000,000 a1b22c333 x  1 \n 2 ٣٤٥٦ ²³ ½ Ⅷ ４５６７",
    "你好，世界！今天的天气很好。 王 王子 こんにちは、カタカナ。안녕하세요 세계",
    "😀 👩‍👩‍👧‍👦 👍🏽🇳🇴 a😀b ❤️!\n",
    "Привет, мир! Γειά σου. مرحبا بالعالم नमस्ते दुनिया สวัสดี",
    "cafe\u0301 café A\u030a \u212b \u1112\u1161\u11ab q\u0323\u0307 \ufb01",
    "an unreachable token",
    " ",
    "a  b   c\t\td \n e\n\n  f \r\n\r\n g\x0b\x0ch   ",
    "a\u00a0b \u00a0\u2003c\u3000\u3000d\u2028e\u0085f\u200bg\ufeffh\u180ei\x1c\x1fj",
    "\x00\x01a\x04b\x06\x7f \x1b[0m \ufffd\U000e0001\U0010ffff",
    "...!!!\n\n ?!\r\n--> <a href='x'>&amp;</a> $_$ (word) #tag",
    "<|endoftext|><|user|>Hi <think> a</think><|im_start|>user\n<|im_end|> <|user <<|user|>> [gMASK]<sop>",
    " " * 300 + "x" + "\n" * 150 + "=" * 270,
    "thenandthere" * 30 + " " + "a" * 257 + " " + "天气很好" * 40,
]
FRAGMENTS = [*" \n\t\rasSt'1.!é王😀\u00a0\u0301", "  ", "'re", "'LL", "the", "23", "<think>", "<|user|>"]
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BOS = "<|begin_of_text|>"


def byte_level(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def words(digits: str) -> dict[str, Any]:
    split = {"type": "Split", "pattern": {"Regex": WORDS % digits}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(False)]}


def families(bos_id: int) -> dict[str, dict[str, Any]]:
    """The fields of tokenizer.json in which families differ, by their names in GGUF."""
    single = [{"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {BOS: {"id": BOS, "ids": [bos_id], "tokens": [BOS]}}
    add_bos = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
    digits = {"type": "Digits", "individual_digits": True}
    return {
        "glm4": {"pre_tokenizer": words(r"\p{N}{1,3}"), "model": {"ignore_merges": True}},
        "llama-bpe": {
            "pre_tokenizer": words(r"\p{N}{1,3}"),
            "model": {"ignore_merges": True},
            "post_processor": {"type": "Sequence", "processors": [byte_level(True), add_bos]},
        },
        "qwen2": {"pre_tokenizer": words(r"\p{N}"), "normalizer": {"type": "NFC"}},
        "gpt-2": {"pre_tokenizer": byte_level(True)},
        "smollm": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, byte_level(True)]}},
    }


def train(texts: list[str]) -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, max_token_length=8, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    file = json.loads(tokenizer.to_str())
    vocabulary = file["model"]["vocab"]
    vocabulary["Ġunreachable"] = len(vocabulary)  # No merge makes it, so only ignore_merges finds it.
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens([BOS, "<|endoftext|>", "<|user|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return json.loads(tokenizer.to_str())


def encodings(file: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    tokenizer = Tokenizer.from_str(json.dumps(file))
    plain = Tokenizer.from_str(json.dumps(file | {"added_tokens": [], "post_processor": None}))
    ids = [tokenizer.encode(text).ids for text in texts]
    plain_ids = {i: plain.encode(text).ids for i, text in enumerate(texts) if "<" in text}
    rng = random.Random(2)
    noise = [[rng.randrange(300) for _ in range(12)] for _ in range(40)]  # Mostly single bytes, so broken UTF-8.
    decoded = [{"ids": row, "text": tokenizer.decode(row, skip_special_tokens=False)} for row in noise]
    return {"ids": ids, "plain": plain_ids, "decoded": decoded}


def write(path: Path, fields: dict[str, Any]) -> None:
    compact = (json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in fields.values())
    path.write_text("{\n" + ",\n".join(f'"{k}":{v}' for k, v in zip(fields, compact, strict=True)) + "\n}\n")


def main(pico: Path, out: Path) -> None:
    rng = random.Random(1)
    texts = TEXTS + ["".join(rng.choices(FRAGMENTS, k=16)) for _ in range(40)]
    small = train(texts)
    write(out / "tokenizer.json", small)
    smollm2 = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    goldens: dict[str, Any] = {"texts": texts}
    for name, path in {"pico-glm5": pico, "SmolLM2": smollm2}.items():
        goldens[name] = encodings(json.loads(path.read_text()), texts)
    bos_id = next(token["id"] for token in small["added_tokens"] if token["content"] == BOS)
    for name, changes in families(bos_id).items():
        file = small | changes | {"model": small["model"] | changes.get("model", {})}
        goldens[name] = {"changes": changes} | encodings(file, texts)
    write(out / "goldens.json", goldens)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
