"""Writes prose.txt, heldout.txt and tokenizer.json.

usage: prepare.py NLTK_CORPORA_DIR DATA_DIR
The prose is public-domain fiction from NLTK's Project Gutenberg selection. Persuasion is held out.
"""

import re
import sys
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tasks import Tasks

BOOKS = (
    "austen-emma austen-sense carroll-alice burgess-busterbrown bryant-stories edgeworth-parents "
    "chesterton-ball chesterton-brown chesterton-thursday melville-moby_dick"
).split()
DATED = re.compile(
    r"\b(nigg|negr|jew|savage|cannibal|darky|coon|injun|squaw|gips|chinam|heathen|hottentot|slave)", re.I
)
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROL = "<|endoftext|> [MASK] [gMASK] [sMASK] <sop> <eop> <|system|> <|user|> <|assistant|> <|observation|>".split()
MARKERS = [
    f"<{slash}{name}>" for name in "think tool_call tool_response arg_key arg_value".split() for slash in ("", "/")
]


def paragraphs(path: Path) -> list[str]:
    blocks = (" ".join(block.split()) for block in re.split(r"\n\s*\n", path.read_text("latin-1")))
    return [
        block.replace("_", "") for block in blocks if len(block) > 30 and block.isascii() and not DATED.search(block)
    ]


corpora, out = Path(sys.argv[1]) / "gutenberg", Path(sys.argv[2])
prose = [p for book in BOOKS for p in paragraphs(corpora / f"{book}.txt")]
(out / "prose.txt").write_text("\n\n".join(prose))
(out / "heldout.txt").write_text("\n\n".join(paragraphs(corpora / "austen-persuasion.txt")))

tasks = Tasks(prose, 0, 1000)
chat = [text for _ in range(2000) for kind in (tasks.chat, tasks.tool_chat) for text, _ in kind()]
unmerged = re.compile("|".join(map(re.escape, CONTROL + MARKERS)) + r"|\d|[^\x00-\x7f]")  # Digits stay single tokens.
tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
    [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
)
tokenizer.decoder = decoders.ByteLevel()
tokenizer.train_from_iterator(
    (piece for text in prose + chat for piece in unmerged.split(text)),
    trainers.BpeTrainer(vocab_size=2020, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False),
)
tokenizer.add_special_tokens(CONTROL)
tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
tokenizer.save(str(out / "tokenizer.json"))
