"""A task to learn from rewards: add two numbers, in few words. See docs/rewards.md.

Run as a script, it prints the dataset.
"""

import json
import re
from itertools import product


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[bool]:
    """Whether the last number in the reply is the right one."""
    numbers = (re.findall(r"\d+", messages[0]["content"]) for messages in completions)
    return [found[-1:] == [right] for found, right in zip(numbers, answer, strict=True)]


if __name__ == "__main__":
    for first, second in product(range(10, 50), range(1, 10)):
        prompt = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is {first} + {second}?"},
        ]
        print(json.dumps({"prompt": prompt, "answer": str(first + second)}))
