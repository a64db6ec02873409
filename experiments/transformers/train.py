"""Trains a tiny BERT from scratch on synthetic sequences. Nothing here refers to the tuner."""

import random

from transformers import (
    BertConfig,
    BertForSequenceClassification,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


def make_dataset(row_count, seed):
    """The label is whether the sequence has the token 1."""
    generator = random.Random(seed)
    sequences = [generator.choices(range(1, 10), k=6) for _ in range(row_count)]
    return [{"input_ids": tokens, "labels": int(1 in tokens)} for tokens in sequences]


def main():
    [arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    config = BertConfig(
        vocab_size=10,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    trainer = Trainer(
        BertForSequenceClassification(config),
        arguments,
        train_dataset=make_dataset(128, seed=0),
        eval_dataset=make_dataset(32, seed=1),
    )
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
