"""Vision-language models: a decoder, and a tower that turns an image into its embeddings."""
