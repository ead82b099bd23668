"""Finding things in generated text as it arrives: stop strings, reasoning and tool calls."""
