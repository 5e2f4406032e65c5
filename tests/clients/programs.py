"""Ordinary programs on each framework, run in an environment of their own. They find the gateway by its variables.

`programs.py NAME PROMPT…` prints what each prompt got: plainly, streamed, and both ways with a tool loop.
"""

import asyncio
import json
import sys


def add(sum: str) -> str:
    """Note the sum down."""
    return sum


async def agents(prompt):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    for tools in ([], [function_tool(add)]):
        agent = Agent(name="adder", model="any", tools=tools)
        yield (await Runner.run(agent, prompt)).final_output
        streamed = Runner.run_streamed(agent, prompt)
        async for _ in streamed.stream_events():
            pass
        yield streamed.final_output


async def pydantic_ai(prompt, model):
    from pydantic_ai import Agent

    for tools in ([], [add]):
        agent = Agent(model, tools=tools)
        yield (await agent.run(prompt)).output
        async with agent.run_stream(prompt) as streamed:
            yield await streamed.get_output()


async def langchain(prompt, api):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = (
        ChatAnthropic(model="any")
        if api == "messages"
        else ChatOpenAI(model="any", use_responses_api=api == "responses")
    )

    async def streamed(model, turns):
        first, *others = [chunk async for chunk in model.astream(turns)]
        return sum(others, first)

    for bound in (model, model.bind_tools([add])):
        for ask in (lambda model, turns: model.ainvoke(turns), streamed):
            turns = [("user", prompt)]
            while (reply := await ask(bound, turns)).tool_calls:
                turns += [reply, *map(tool(add).invoke, reply.tool_calls)]
            yield reply.text


async def main(name, *prompts):
    program, *arguments = name.split()
    print(json.dumps([[text async for text in globals()[program](prompt, *arguments)] for prompt in prompts]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
