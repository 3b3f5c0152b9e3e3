"""How often the `openai` client's `parse` succeeds at a temperature of 1.5, on SmolLM2-135M."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
from pydantic import BaseModel

import models
from common import print_header, print_row

DRAWS = 50


class Pet(BaseModel):
    name: str
    age: int
    story: str


class Recipe(BaseModel):
    title: str
    minutes: float
    steps: list[str]


def main():
    command = [
        sys.executable,
        "-m",
        "ggufsmith",
        "serve",
        models.gguf("smollm2", "Q8_0"),
        "--port",
        "0",
    ]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(17) as pool,
    ):
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            pool.submit(server.stderr.read)
            client = openai.OpenAI(base_url=re.search(r"http://\S+/v1", line)[0], api_key="none")
            print_header("Model", f"Parsed, of {DRAWS}", "Most tokens")
            for kind in (Pet, Recipe):
                counts = list(
                    filter(None, pool.map(draw, [client] * DRAWS, [kind] * DRAWS, range(DRAWS)))
                )
                print_row(kind.__name__, len(counts), max(counts))
        finally:
            server.kill()


def draw(client, kind, seed):
    """The tokens that it took, or None if they ran out."""
    messages = [{"role": "user", "content": f"Invent a {kind.__name__.lower()}."}]
    try:
        answer = client.chat.completions.parse(
            model="any",
            messages=messages,
            response_format=kind,
            temperature=1.5,
            max_tokens=1000,
            seed=seed,
        )
    except openai.LengthFinishReasonError:
        return None
    return answer.usage.completion_tokens


if __name__ == "__main__":
    main()
