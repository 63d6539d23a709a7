"""transformers' Trainer with fp8 gradients: torchrun --nproc-per-node 2 examples/with_trainer.py"""

import torch
from network import Network, report, samples
from transformers import Trainer, TrainingArguments

from fxcast.frameworks.transformers import attach

arguments = TrainingArguments(
    "trainer_output",
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    per_device_train_batch_size=64,
    num_train_epochs=1,
    learning_rate=1e-3,
)
trainer = Trainer(Network(), arguments, train_dataset=samples())
attachment = attach(trainer, wire="e4m3")

report(trainer.train().training_loss, attachment.handle.stats())
trainer.accelerator.end_training()
