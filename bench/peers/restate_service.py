"""A conversation as a Restate virtual object: history in state, each call in the journal."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import restate
from hypercorn.config import Config
from hypercorn.run import run
from openai import AsyncOpenAI


def create_conversation_object(
    name: str, publish_delta: Callable[[str, str], None]
) -> restate.VirtualObject:
    """`publish_delta` receives the conversation's key and each text delta."""
    conversation = restate.VirtualObject(name)

    @conversation.handler(name="turn")
    async def run_turn(ctx: restate.ObjectContext, text: str) -> str:
        history = await ctx.get("history") or []
        history.append({"role": "user", "content": text})
        on_delta = partial(publish_delta, ctx.key())
        while True:
            reply = await ctx.run_typed(
                "model", request_completion, messages=history, on_delta=on_delta
            )
            history.append(reply)
            if "tool_calls" not in reply:
                ctx.set("history", history)
                return str(reply["content"])
            for call in reply["tool_calls"]:
                command = json.loads(call["function"]["arguments"])["command"]
                output = await ctx.run_typed("shell", run_command, command=command)
                history.append({"role": "tool", "tool_call_id": call["id"], "content": output})

    @conversation.handler(name="length", kind="shared")
    async def get_length(ctx: restate.ObjectSharedContext) -> int:
        return len(await ctx.get("history") or [])

    return conversation


async def request_completion(messages: list[Any], on_delta: Callable[[str], None]) -> Any:
    """Return the assistant message. The mock model sends each call in one fragment."""
    stream = await get_model_client().chat.completions.create(
        model="bench", messages=messages, stream=True, stream_options={"include_usage": True}
    )
    deltas, calls = [], []
    async for chunk in stream:
        for choice in chunk.choices:
            if text := choice.delta.content:
                deltas.append(text)
                on_delta(text)
            calls += [call.to_dict() for call in choice.delta.tool_calls or ()]
    message = {"role": "assistant", "content": "".join(deltas)}
    return message | {"tool_calls": calls} if calls else message


def run_command(command: str) -> str:
    """The SDK runs this in a thread. `subprocess` uses vfork, and uvloop would fork the worker."""
    return subprocess.run(["/bin/bash", "-c", command], capture_output=True, text=True).stdout


@cache
def get_model_client() -> AsyncOpenAI:
    return AsyncOpenAI(base_url=os.environ["MODEL_URL"], api_key="bench")


def build_config(port: int, **settings: object) -> Config:
    """Return the production settings of Restate's guide to serving Python."""
    unlimited = 2**31 - 1
    return Config.from_mapping(
        bind=f"127.0.0.1:{port}",
        h2_max_concurrent_streams=unlimited,
        keep_alive_max_requests=unlimited,
        keep_alive_timeout=unlimited,
        **settings,
    )


app = restate.app([create_conversation_object("Conversation", lambda key, text: None)])

if __name__ == "__main__":
    path, worker_count = "bench.peers.restate_service:app", os.cpu_count()
    port = int(sys.argv[1])
    run(build_config(port, application_path=path, worker_class="uvloop", workers=worker_count))
