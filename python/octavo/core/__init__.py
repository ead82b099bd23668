"""Options and the data types that the other packages exchange. No torch, no tokenizer."""
