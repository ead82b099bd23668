"""The tokenizer of a GGUF file, rebuilt from its vocabulary so that it gives llama.cpp's ids."""
