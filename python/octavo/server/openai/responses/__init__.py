"""The parts of the Responses API: its request, items, tools, output and store."""
