from vllm import LLM, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
parser.set_defaults(model="meta-llama/Llama-3.2-1B-Instruct")
parser.add_argument("--max-tokens", type=int)
args = vars(parser.parse_args(["--max_model_len", "1K", "--max-tokens", "2", "--async-scheduling"]))
max_tokens = args.pop("max_tokens")

llm = LLM(**args)
params = llm.get_default_sampling_params()
params.max_tokens = max_tokens
(output,) = llm.chat([{"role": "user", "content": "Hello"}], params, use_tqdm=False)
assert "Hello" in output.prompt and len(output.outputs[0].token_ids) == 2
assert llm.llm_engine.model_config.max_model_len == 1024
