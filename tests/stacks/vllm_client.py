"""Sends requests to the vLLM server of this network namespace, and prints `answer N TOKENS` for each.

Request N always has the same prompt, and is answered greedily.
"""

import argparse
import itertools
import json
import urllib.request

parser = argparse.ArgumentParser()
parser.add_argument("--requests", type=int, help="end after so many")
parser.add_argument("--prompt-tokens", type=int, default=4)
parser.add_argument("--new-tokens", type=int, default=16)
arguments = parser.parse_args()

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for number in itertools.islice(itertools.count(), arguments.requests):
    body = {
        "model": "tiny",
        "prompt": [3 + (7 * number + index) % 500 for index in range(arguments.prompt_tokens)],
        "max_tokens": arguments.new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    request = urllib.request.Request(
        "http://127.0.0.1:8000/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with opener.open(request) as answer:
        print("answer", number, *json.load(answer)["choices"][0]["token_ids"], flush=True)
