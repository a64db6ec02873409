# Sweeps a script that was written without tunecli in mind, and stops poor trials early.
script:
  command: python train.py {args} --out {checkpoint_dir}
  bool_args: flag
  resume_args: --resume
  metrics_from: 'epoch (?P<training_iteration>\d+): accuracy (?P<accuracy>\S+)'
  config:
    lr: {loguniform: [1e-3, 1]}
    batch-size: {choice: [16, 64, 256]}
    shuffle: true
  num_samples: 16
  seed: 1
  metric: accuracy
  mode: max
  scheduler: {type: asha, max_t: 27}
  pass_criteria: {accuracy: 0.9}
