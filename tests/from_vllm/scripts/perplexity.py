from vllm import LLM, SamplingParams
from vllm.inputs import PromptType, TokensPrompt
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput

llm = LLM(model="facebook/opt-125m")
config = llm.llm_engine.model_config
tokens = llm.llm_engine.tokenizer.encode("A text to be scored.")[: config.max_model_len - 1]
prompt: PromptType = TokensPrompt(prompt_token_ids=tokens)
(output,) = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=1))
assert isinstance(output, RequestOutput) and isinstance(output.outputs[0], CompletionOutput)
scores = [each[t] for t, each in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
assert all(isinstance(score, Logprob) and score.logprob < 0 for score in scores)
assert config.get_vocab_size() == config.hf_config.vocab_size > max(tokens)
