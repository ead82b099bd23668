"""Where runners live. Each executor meets the engine's `Executor` protocol."""
