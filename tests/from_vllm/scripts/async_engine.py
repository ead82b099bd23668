import asyncio

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.sampling_params import SamplingParams
from vllm.utils import random_uuid

args = AsyncEngineArgs(model="facebook/opt-125m", enable_log_requests=False)
engine = AsyncLLMEngine.from_engine_args(args)


async def answer(prompt):
    request_id = random_uuid()
    outputs = [each async for each in engine.generate(prompt, SamplingParams(), request_id)]
    assert outputs[-1].finished and outputs[-1].request_id == request_id


async def main():
    await asyncio.gather(answer("One"), answer("Two"))


asyncio.run(main())
assert not engine.errored
