# Tunes an ordinary Lightning script. Trials pause at each rung, and the best resume from last.ckpt.
lightning:
  command: python train.py {args} --out {checkpoint_dir}
  resume_args: --resume {latest_checkpoint}
  metrics_from: lightning
  config:
    lr: {grid_search: [0.001, 0.01, 0.1]}
    width: {grid_search: [4, 16, 64]}
  seed: 1
  metric: val_loss
  mode: min
  scheduler: {type: asha, promotion: true, max_t: 9, reduction_factor: 3}
