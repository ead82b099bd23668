"""Loading a tokenizer, and turning text into token ids."""
