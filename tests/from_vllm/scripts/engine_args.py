from dataclasses import asdict, replace

from vllm import LLM
from vllm.engine.arg_utils import EngineArgs

engine_args = EngineArgs(model="Qwen/Qwen3-0.6B", max_model_len=512, mm_processor_cache_gb=0)
engine_args = replace(engine_args, max_num_seqs=5)
engine_args.block_size = 32
llm = LLM(**asdict(engine_args) | {"seed": 7})
config = llm.llm_engine.vllm_config
assert (config.scheduler_config.max_num_seqs, config.cache_config.block_size) == (5, 32)
assert (config.model_config.seed, config.model_config.model) == (7, engine_args.model)
