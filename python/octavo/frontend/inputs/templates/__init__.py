"""Chat templates: what each one takes, and conversations rewritten to suit it."""
