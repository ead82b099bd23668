import argparse

from vllm import EngineArgs, LLMEngine, RequestOutput, SamplingParams

parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args(["--model", "facebook/opt-125m", "-tp", "1"])
engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))

waiting, finished = [f"Prompt {i}" for i in range(args.rounds)], {}
while waiting or engine.has_unfinished_requests():
    if waiting:
        prompt = waiting.pop()
        engine.add_request(f"id of {prompt}", prompt, SamplingParams(max_tokens=4))
    outputs: list[RequestOutput] = engine.step()
    finished |= {output.request_id: output.prompt for output in outputs if output.finished}
assert finished == {f"id of Prompt {i}": f"Prompt {i}" for i in range(3)}
