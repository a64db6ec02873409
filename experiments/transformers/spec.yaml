# Tunes an ordinary Trainer script. Trials pause at each rung, and the best resume from checkpoint-N.
transformers:
  command: >-
    python train.py {args} --output_dir {checkpoint_dir}
    --eval_strategy epoch --save_strategy epoch --num_train_epochs 9 --use_cpu
  resume_args: --resume_from_checkpoint {latest_checkpoint}
  metrics_from: transformers
  config:
    learning_rate: {grid_search: [1e-4, 1e-3, 1e-2]}
    per_device_train_batch_size: {grid_search: [8, 16, 32]}
  seed: 1
  metric: eval_loss
  mode: min
  scheduler: {type: asha, promotion: true, max_t: 9, reduction_factor: 3}
