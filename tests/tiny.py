"""Small random models saved by transformers, and comparing Octavo with it on them."""

import resource
from contextlib import contextmanager

import torch
import transformers

from octavo import SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VOCABULARY = 211

LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_model(folder, config, auto=transformers.AutoModelForCausalLM, **saving):
    """Save a model whose every parameter matters: no norm is all ones, and no bias all zeros."""
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.15 if parameter.dim() > 1 else 0.3))
    model.save_pretrained(folder, **saving)
    return model


@contextmanager
def full_disk(room=100_000):
    """No file of this process can grow beyond so many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def random_prompt(rng, length, vocabulary=VOCABULARY):
    return {"prompt_token_ids": [rng.randrange(3, vocabulary) for _ in range(length)]}


def generate(llm, prompts, **params):
    return llm.generate(prompts, SamplingParams(**params), use_tqdm=False)


def reference_logprobs(model, tokens, **inputs):
    """transformers' log-softmax after each token. `inputs` are pixels, or an encoder's."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    with torch.no_grad():
        return model(**inputs | {name: torch.tensor([tokens])}).logits[0].double().log_softmax(-1)


def logprob_errors(output, model, **inputs):
    """How far each logprob of an output, prompt and generated, is from transformers'."""
    sample = output.outputs[0]
    expected = reference_logprobs(model, output.prompt_token_ids + sample.token_ids, **inputs)
    positions = output.prompt_logprobs[1:] + sample.logprobs
    return torch.tensor(
        [
            abs(entry.logprob - row[token])
            for row, entries in zip(expected[:-1], positions, strict=True)
            for token, entry in entries.items()
        ]
    )


def assert_matches_transformers(llm, model, prompt, max_tokens=12, tolerance=2e-3):
    scoring = {"logprobs": 3, "prompt_logprobs": 3, "max_tokens": max_tokens, "ignore_eos": True}
    (output,) = generate(llm, prompt, temperature=0, **scoring)
    assert logprob_errors(output, model).max() < tolerance
