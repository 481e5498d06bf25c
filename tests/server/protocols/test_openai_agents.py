"""The `openai-agents` package runs its own tool loop over `/v1/responses`."""

import asyncio

import agents
import openai
import pytest

from tests.support.scripted import KEY, last_prompt

agents.set_tracing_disabled(True)  # It would send traces to OpenAI.


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("stored", [False, True], ids=["items", "previous_response_id"])
def test_an_agent_completes_a_tool_loop(scripted, stream, stored):
    asked = []

    @agents.function_tool
    async def weather(city: str) -> str:
        """Tell the weather in a city."""
        asked.append(city)
        return f"rain in {city}"

    async def run():
        url, http = str(scripted.http.base_url.join("/v1")), openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http, max_retries=0) as client:
            model, settings = agents.OpenAIResponsesModel("tiny", client), agents.ModelSettings(store=stored)
            agent = agents.Agent(
                "forecaster", instructions="Be brief.", model=model, model_settings=settings, tools=[weather]
            )
            if not stream:
                return await agents.Runner.run(agent, "Weather?", auto_previous_response_id=stored)
            result = agents.Runner.run_streamed(agent, "Weather?", auto_previous_response_id=stored)
            async for event in result.stream_events():
                if event.type == "raw_response_event":
                    type(event.data).model_validate(event.data.to_dict())
            return result

    assert asyncio.run(run()).final_output == "Rain in all three."
    assert asked == ["Kiel", "Rome", "Oslo"]
    assert "<think>Two more.</think>" in last_prompt(scripted)
