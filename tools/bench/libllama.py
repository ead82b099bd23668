"""llama.cpp's logits for every token of a prompt, which only its C library gives."""

import ctypes
import os
from ctypes import POINTER, c_float, c_int8, c_int32, c_void_p
from typing import Any

import numpy as np
import torch


class _Options(ctypes.Structure):
    """Room for a struct of options, which stay at their defaults."""

    _fields_ = (("bytes", ctypes.c_uint64 * 128),)


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        *((name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id")),
        ("logits", POINTER(c_int8)),
    )


class LlamaCpp:
    """A GGUF file in `libllama.so`, with its default context of 512 tokens."""

    def __init__(self, library: str, model: str) -> None:
        self._library = ctypes.CDLL(library)
        self._call("backend_init", None)
        options = self._call("model_default_params", _Options)
        loaded = self._call("model_load_from_file", c_void_p, os.fsencode(model), options)
        if not loaded:
            raise RuntimeError(f"{library} could not load {model}")
        options = self._call("context_default_params", _Options)
        self._context = c_void_p(self._call("init_from_model", c_void_p, c_void_p(loaded), options))
        self._call("set_n_threads", None, self._context, *[torch.get_num_threads()] * 2)
        vocabulary = c_void_p(self._call("model_get_vocab", c_void_p, c_void_p(loaded)))
        self._width = self._call("vocab_n_tokens", c_int32, vocabulary)

    def logprobs(self, window: list[int]) -> torch.Tensor:
        """The whole distribution after each token but the last."""
        memory = c_void_p(self._call("get_memory", c_void_p, self._context))
        self._call("memory_clear", None, memory, True)
        count = len(window)
        tokens, wanted = (c_int32 * count)(*window), (c_int8 * count)(*[1] * count)
        batch = _Batch(n_tokens=count, token=ctypes.addressof(tokens), logits=wanted)
        if status := self._call("decode", c_int32, self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = self._call("get_logits", POINTER(c_float), self._context)
        return torch.from_numpy(
            np.ctypeslib.as_array(logits, (count - 1, self._width))
        ).log_softmax(1)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(self._library, f"llama_{name}")
        function.restype = result
        return function(*arguments)
