"""The routes for reinforcement learning, which exist only if they are enabled."""
