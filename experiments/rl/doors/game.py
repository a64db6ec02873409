"""A coordination game for two agents, with PettingZoo's parallel interface.

In each round a prize is behind one of several doors, and each agent opens one. An agent earns 1 for
the prize's door, and 1 more if the other agent opened it too. The prize moves every `hold_rounds`
rounds. `row` always sees where it is; the arrangement determines what `column` sees.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

ARRANGEMENTS = ("nothing", "own_reward", "partner_action", "prize")


class Doors(ParallelEnv):
    """Plays `round_count` rounds with `door_count` doors, in one of `ARRANGEMENTS`."""

    def __init__(self, column_sees="prize", door_count=3, round_count=12, hold_rounds=4):
        if column_sees not in ARRANGEMENTS:
            raise ValueError(f"column_sees must be one of {ARRANGEMENTS}, not {column_sees!r}")
        self.metadata = {"name": "doors"}
        self.possible_agents = ["row", "column"]
        self._column_sees = column_sees
        self._door_count = door_count
        self._round_count = round_count
        self._hold_rounds = hold_rounds
        self._random = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Discrete(self._door_count + 1)  # The last value is "unknown".

    def action_space(self, agent):
        return spaces.Discrete(self._door_count)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._round = 0
        self._joint_success_count = 0
        self._prize = self._random.integers(self._door_count)
        return self._observe(self._door_count, self._door_count), {}

    def step(self, actions):
        has_prize = {agent: action == self._prize for agent, action in actions.items()}
        is_joint_success = all(has_prize.values())
        rewards = {agent: float(has_prize[agent]) + is_joint_success for agent in self.agents}
        self._joint_success_count += is_joint_success
        self._round += 1
        if self._round % self._hold_rounds == 0:
            self._prize = self._random.integers(self._door_count)

        rewarded_door = actions["column"] if has_prize["column"] else self._door_count
        observations = self._observe(actions["row"], rewarded_door)
        is_over = self._round == self._round_count
        terminations = dict.fromkeys(self.agents, is_over)
        truncations = dict.fromkeys(self.agents, False)
        coordination = self._joint_success_count / self._round
        infos = {agent: {"coordination": coordination} for agent in self.agents}
        if is_over:
            self.agents = []
        return observations, rewards, terminations, truncations, infos

    def _observe(self, partner_action, rewarded_door):
        column_observations = {
            "nothing": self._door_count,
            "own_reward": rewarded_door,
            "partner_action": partner_action,
            "prize": self._prize,
        }
        return {"row": self._prize, "column": column_observations[self._column_sees]}
