"""Writes expected.json: what transformers computes from the GGUF's dequantised weights.

usage: expect.py MODEL_DIR DATA_DIR
expected.json is written to MODEL_DIR.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from load import load_model, load_tokenizer, load_with_mtp
from tasks import SCHEMAS

TOKENIZER = load_tokenizer()
STOPS = TOKENIZER.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
Json = dict[str, Any]


def encode(text: str) -> list[int]:
    return TOKENIZER.encode(text, add_special_tokens=False)


def scored(folder: Path, name: str, ids: list[int], **overrides: Any) -> Json:
    tokens = torch.tensor(ids)
    logprobs = load_model(folder, **overrides)(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    return {
        "name": name,
        "overrides": overrides,
        "ids": ids,
        "logprobs": [round(x, 5) for x in logprobs.flatten().tolist()],
    }


def drafted(folder: Path, ids: list[int]) -> float:
    """The MTP layer's mean log-probability for ids[2:]."""
    tokens = torch.tensor([ids])
    return round(-load_with_mtp(folder)(tokens, tokens, torch.zeros_like(tokens), False)[1].item(), 5)


def greedy(model: Any, prompt: str, limit: int) -> Json:
    ids = encode(prompt)
    result = model.generate(
        torch.tensor([ids]),
        max_new_tokens=limit,
        do_sample=False,
        eos_token_id=STOPS,
        pad_token_id=STOPS[0],
        output_logits=True,
        return_dict_in_generate=True,
    )
    output, best = result.sequences[0, len(ids) :].tolist(), torch.cat(result.logits).topk(2).values
    return {
        "prompt": prompt,
        "prompt_ids": ids,
        "output": TOKENIZER.decode(output),
        "output_ids": output,
        "margin": round((best[:, 0] - best[:, 1]).min().item(), 2),
    }


def tool(name: str) -> Json:
    about, fields, required = SCHEMAS[name]
    parameters = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in fields.items()},
        "required": required,
    }
    return {"type": "function", "function": {"name": name, "description": about, "parameters": parameters}}


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def chats(prose: str) -> list[tuple[str, list[Json], list[str], bool]]:
    """Each is a name, the messages, the tools' names, and whether thinking is on."""
    haystack = (
        f"{prose[9000:9900]} The code for the harbour is 58213. {prose[9900:13600]}"
        "\n\nWhat is the code for the harbour?"
    )
    cases: list[tuple[str, list[Json], list[str], bool]] = [
        ("capital", [user("What is the capital of France?")], [], False),
        ("sum", [user("What is 127 + 485?")], [], True),
        ("count", [user("Count from 1 to 50.")], [], False),
        ("unicode", [user("Repeat: café 😀 你好 мир")], [], False),
        (
            "json",
            [{"role": "system", "content": "Be brief."}, user("Zoë is 31 and lives in Oslo. Answer in JSON.")],
            [],
            True,
        ),
        (
            "memory",
            [user("My name is Kofi."), {"role": "assistant", "content": "Hello, Kofi."}, user("What is my name?")],
            [],
            False,
        ),
        ("needle", [user(haystack)], [], False),
    ]
    loops: list[tuple[str, str, list[tuple[Json, str]]]] = [
        (
            "get_weather",
            "What is the weather in Paris and Tokyo?",
            [({"city": "Paris"}, "sunny, 21°C"), ({"city": "Tokyo"}, "raining, 14°C")],
        ),
        ("add", "Add 17 and 25.", [({"a": 17, "b": 25}, "42")]),
        ("read_file", "Read the file 2048", [({"path": "2048"}, "the door is open")]),
        ("set_tags", "Tag the public note with sea, ship.", [({"tags": ["sea", "ship"], "public": True}, "ok")]),
    ]
    for name, question, calls in loops:
        called = {
            "role": "assistant",
            "content": "",
            "tool_calls": [
                {"type": "function", "function": {"name": name, "arguments": arguments}} for arguments, _ in calls
            ],
        }
        results = [{"role": "tool", "content": result} for _, result in calls]
        cases += [
            (f"{name} call", [user(question)], [name], True),
            (f"{name} result", [user(question), called, *results], [name], True),
        ]
    return cases


def main(folder: Path, data: Path) -> None:
    prose, model = (data / "heldout.txt").read_text(), load_model(folder)
    long = encode("[gMASK]<sop>" + prose[40000:48000])[:2000]
    scores = [
        scored(folder, f"short {i}", encode("[gMASK]<sop>" + prose[20000 + 2000 * i :][:1500])[:256]) for i in range(4)
    ]
    for case in scores:
        case["mtp_mean_logprob"] = drafted(folder, case["ids"])
    scores += [
        scored(folder, "long", long),
        scored(folder, "long, top 32", long, index_topk=32),
        scored(folder, "long, top 32, shared", long, index_topk=32, indexer_types=["full", "shared", "full", "shared"]),
    ]
    answers = [
        {"name": name, **greedy(model, prompt, 8)}
        for name, prompt in (("numbers", "1 2 3 4 5 6 7 8 9 10 11"), ("days", "Monday, Tuesday, Wednesday,"))
    ]
    for name, messages, names, thinking in chats(prose):
        request: Json = {"tools": [tool(n) for n in names] or None, "enable_thinking": thinking}
        prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **request)
        answers.append({"name": name, "messages": messages, **request, **greedy(model, prompt, 300)})
    lines = (",\n".join(json.dumps(case, ensure_ascii=False) for case in cases) for cases in (scores, answers))
    (folder / "expected.json").write_text('{{"scores": [\n{}\n], "answers": [\n{}\n]}}\n'.format(*lines))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
