"""The built-in RL algorithms: class trainables on Stable-Baselines3 (SB3) or RLlib."""
