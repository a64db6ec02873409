# Does it matter how an agent is shown the world? Four arrangements, twenty runs of each.
#
#   tunecli run experiments/observations/spec.yaml
#   tunecli analyze --metric catch_rate --at 200 --group-by arrangement --plot
observations:
  run: game.py:train
  config:
    arrangement: {grid_search: [A, B, C, D]}
    lr: 0.3
  repeats: 20
  seed: 0
  stop: {training_iteration: 200}
  metric: catch_rate
  mode: max
