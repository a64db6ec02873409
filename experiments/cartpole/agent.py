"""A linear policy, learned by the cross-entropy method."""

import gymnasium
import numpy as np

import tunecli

EPISODES_PER_STEP = 20


class Agent(tunecli.Trainable):
    def setup(self, config):
        self.env = gymnasium.make(config["env"])
        self.env.reset(seed=self.context.get_seed())
        self.mean = np.zeros(self.env.observation_space.shape)
        self.spread = np.ones_like(self.mean)

    def step(self):
        policies = np.random.normal(self.mean, self.spread, (EPISODES_PER_STEP, len(self.mean)))
        rewards, lengths = np.array([self.run_episode(policy) for policy in policies]).T
        elite_count = int(self.config["elite_share"] * len(policies))
        elite = policies[np.argsort(-rewards)[:elite_count]]
        self.mean = elite.mean(axis=0)
        self.spread = elite.std(axis=0) + self.config["noise"]
        return {
            "episode_reward_mean": rewards.mean(),
            "episodes_this_iter": len(rewards),
            "timesteps_this_iter": int(lengths.sum()),
        }

    def run_episode(self, policy):
        """Return the total reward and the length of one episode under the weights `policy`."""
        observation, _ = self.env.reset()
        total_reward = 0.0
        length = 0
        while True:
            action = int(observation @ policy > 0)
            observation, reward, terminated, truncated, _ = self.env.step(action)
            total_reward += reward
            length += 1
            if terminated or truncated:
                return total_reward, length

    def save_checkpoint(self, checkpoint_dir):
        return {"mean": self.mean, "spread": self.spread}

    def load_checkpoint(self, state):
        self.mean = state["mean"]
        self.spread = state["spread"]
