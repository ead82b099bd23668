import asyncio

from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM


async def main():
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model="Qwen/Qwen3-0.6B", enforce_eager=True))
    params = SamplingParams(max_tokens=6, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    tokens = []
    async for output in engine.generate(request_id="a", prompt="Once", sampling_params=params):
        tokens += output.outputs[0].token_ids
    engine.shutdown()
    assert len(tokens) == 6


asyncio.run(main())
