"""Makes calls with the official clients, and prints as JSON the tokens that each saw.

Usage: clients.py URL CALL...
Each CALL is a function here, and also the key of the client that makes it.
"""

import json
import sys
from itertools import islice

import anthropic
import openai

URL = sys.argv[1]
MODEL = "any"
PROMPT = "Tell a very long story about a lighthouse keeper."
TOKENS = 200
ABORT_AFTER = 60


def options(name):
    headers = {"x-client-id": name, "x-lab-token-ms": "2"}
    return {"api_key": "unused", "max_retries": 0, "default_headers": headers}


def chat(name, **more):
    client = openai.OpenAI(base_url=f"{URL}/v1", **options(name))
    return client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": PROMPT}],
        max_tokens=TOKENS,
        temperature=0,
        **more,
    )


def responses(name, **more):
    client = openai.OpenAI(base_url=f"{URL}/v1", **options(name))
    return client.responses.create(
        model=MODEL, input=PROMPT, max_output_tokens=TOKENS, **more
    )


def messages(name):
    return anthropic.Anthropic(base_url=URL, **options(name)).messages


MESSAGE = {
    "model": MODEL,
    "messages": [{"role": "user", "content": PROMPT}],
    "max_tokens": TOKENS,
}


def total(usage):
    cached = [usage.cache_creation_input_tokens, usage.cache_read_input_tokens]
    return usage.input_tokens + usage.output_tokens + sum(it or 0 for it in cached)


def chat_whole(name):
    return chat(name).usage.total_tokens


def chat_streamed(name):
    *_, last = chat(name, stream=True, stream_options={"include_usage": True})
    return last.usage.total_tokens


def chat_silent(name):
    chunks = chat(name, stream=True)
    return sum(1 for chunk in chunks if chunk.choices[0].delta.content)


def chat_aborted(name):
    with chat(name, stream=True, stream_options={"include_usage": True}) as chunks:
        return len(list(islice(chunks, ABORT_AFTER)))


def responses_whole(name):
    return responses(name).usage.total_tokens


def responses_streamed(name):
    *_, last = responses(name, stream=True)
    return last.response.usage.total_tokens


def messages_whole(name):
    return total(messages(name).create(**MESSAGE).usage)


def messages_streamed(name):
    with messages(name).stream(**MESSAGE) as stream:
        return total(stream.get_final_message().usage)


def messages_aborted(name):
    with messages(name).stream(**MESSAGE) as stream:
        return len(list(islice(stream.text_stream, ABORT_AFTER)))


def refused(name):
    """Spends until both clients raise their own error for a rate limit."""
    spent = 0
    try:
        for _ in range(50):
            spent += chat_whole(name)
    except openai.RateLimitError as error:
        assert int(error.response.headers["retry-after"]) > 0
    try:
        messages_whole(name)
    except anthropic.RateLimitError:
        return spent
    raise AssertionError("the quota was never spent")


print(json.dumps({name: globals()[name](name) for name in sys.argv[2:]}))
