"""Reads `go test -json`, prints what `go test` would, and fails on any skip that hardware does not explain.

A test that skips for want of a download or a file would otherwise pass unnoticed for ever.
"""

import json
import re
import sys
from collections import Counter, defaultdict

MISSING_HARDWARE = re.compile(r"\bGPU\b|\bCUDA\b|\bno avx-?512", re.IGNORECASE)
LOG_PREFIX = re.compile(r"^\s+\S+\.go:\d+: ", re.MULTILINE)


def skip_reason(output: str) -> str:
    """The message of t.Skip is the last thing that a test logs."""
    messages = LOG_PREFIX.split(output.rpartition("--- SKIP")[0])[1:]
    return messages[-1].strip() if messages else "no reason given"


def main() -> int:
    outputs: defaultdict[tuple[str, str], str] = defaultdict(str)
    counts: Counter[str] = Counter()
    broken = False
    for line in sys.stdin:
        event = json.loads(line)
        action, package, test = event["Action"], event.get("Package", ""), event.get("Test", "")
        if action == "build-output":
            print(event["Output"], end="")
        elif action == "output" and not event["Output"].startswith("=== "):
            outputs[package, test] += event["Output"]
        elif action in ("pass", "fail", "skip"):
            output = outputs.pop((package, test), "")
            if test:
                counts[action] += 1
            if action == "fail":
                broken = True
                # A panic or a timeout leaves tests that never end, and its trace is in their output.
                unfinished = [outputs.pop(key) for key in list(outputs) if key[0] == package and not test]
                print(*unfinished, output, sep="", end="", flush=True)
            elif not test:
                print(output.removeprefix("PASS\n"), end="", flush=True)
            elif action == "skip":
                reason = skip_reason(output)
                allowed = MISSING_HARDWARE.search(reason) is not None
                broken |= not allowed
                print(f"{'skipped' if allowed else 'FAIL: may not skip'} {package} {test}: {reason}")
    print(f"{counts['pass']} tests passed, {counts['fail']} failed, {counts['skip']} skipped")
    return 1 if broken or counts["pass"] == 0 else 0


if __name__ == "__main__":
    sys.exit(main())
