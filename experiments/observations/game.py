"""Two hunters on a ring learn, by independent Q-learning, to trap a hare between them."""

import random
from collections import defaultdict, deque

RING_SIZE = 9
MOVES = (-1, 0, 1)
STEPS = 6
EPISODES_PER_ITERATION = 4
DISCOUNT = 0.8
EXPLORATION = 0.1

# A hunter's observation, given its position, its partner's and the hare's.
ARRANGEMENTS = {
    "A": lambda me, partner, hare: (me, partner, hare),
    "B": lambda me, partner, hare: ((partner - me) % RING_SIZE, (hare - me) % RING_SIZE),
    "C": lambda me, partner, hare: (hare - me) % RING_SIZE,
    "D": lambda me, partner, hare: (me, hare),
}


def choose_move(values):
    """Return the index of a move, epsilon-greedily by its Q-value in `values`."""
    if random.random() < EXPLORATION:
        return random.randrange(len(MOVES))
    best = max(values)
    return random.choice([move for move, value in enumerate(values) if value == best])


def run_episode(tables, observe, lr):
    """Run one episode, updating the Q-`tables`. Return whether the hare was caught."""
    hare, *hunters = random.sample(range(RING_SIZE), 3)

    def get_q_values():
        return [tables[i][observe(hunters[i], hunters[1 - i], hare)] for i in (0, 1)]

    q_values = get_q_values()
    for _ in range(STEPS):
        moves = [choose_move(values) for values in q_values]
        hunters = [
            (position + MOVES[move]) % RING_SIZE
            for position, move in zip(hunters, moves, strict=True)
        ]
        caught = {(position - hare) % RING_SIZE for position in hunters} == {1, RING_SIZE - 1}
        next_q_values = get_q_values()
        for values, move, next_values in zip(q_values, moves, next_q_values, strict=True):
            target = 1.0 if caught else DISCOUNT * max(next_values)
            values[move] += lr * (target - values[move])
        if caught:
            return True
        q_values = next_q_values
    return False


def train(config):
    observe = ARRANGEMENTS[config["arrangement"]]
    tables = [defaultdict(lambda: [0.0] * len(MOVES)) for _ in range(2)]
    recent = deque(maxlen=100)
    # A trial runs in a separate directory and with a separate seed, so this code sets up neither.
    with open("episodes.csv", "w") as log:
        log.write("caught\n")
        while True:
            for _ in range(EPISODES_PER_ITERATION):
                recent.append(run_episode(tables, observe, config["lr"]))
                log.write(f"{recent[-1]:d}\n")
            log.flush()
            yield {"catch_rate": sum(recent) / len(recent), "states_seen": len(tables[0])}
