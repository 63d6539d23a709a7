"""Lightning with fp8 gradients: torchrun --nproc-per-node 2 examples/with_lightning.py"""

import lightning
import torch
from network import Network, report, samples
from torch.utils.data import DataLoader

from fxcast.frameworks.lightning import FxcastCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = Network()

    def training_step(self, batch):
        loss = self.network(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


callback = FxcastCallback(wire="e4m3")
trainer = lightning.Trainer(
    devices=2,
    strategy="ddp",
    precision="bf16-mixed",
    max_epochs=1,
    callbacks=[callback],
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Classifier(), DataLoader(samples(), batch_size=64))  # 64 on each device, 128 in all

report(trainer.callback_metrics["loss"].item(), callback.handle.stats())
