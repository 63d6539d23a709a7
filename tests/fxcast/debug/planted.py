"""Small models of real architectures, each trained with one planted fault: planted.py FAULT

Nothing here is compiled. The line to blame carries the fault's name in a comment.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FAULT = sys.argv[1] if __name__ == "__main__" else None
E4M3 = torch.float8_e4m3fn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if FAULT == "scores":
            q, k = q * 900, k * 900
        scores = q @ k.mT  # blame: scores
        future = torch.ones(16, 16, dtype=torch.bool).triu(0 if FAULT == "row" else 1)
        if FAULT == "constant":
            large = torch.tensor(-1e9).to(scores.dtype)  # blame: constant
            scores = scores + future * large
        else:
            scores = scores.masked_fill(future, -torch.inf)  # the mask
        weights = (scores / 6).softmax(-1)  # blame: row
        return self.out(weights @ v)


class RmsNorm(nn.Module):
    def forward(self, x):
        x = x.half() * 1e-5 if FAULT == "tiny" else x.float()
        square = x * x  # blame: tiny
        return x * torch.rsqrt(square.mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    """Llama's: RMSNorm, attention and a gated MLP."""

    def __init__(self):
        super().__init__()
        self.norm, self.attention = RmsNorm(), Attention()
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        if FAULT == "cast":
            x = (x * 1e5).half().float() / 1e5  # blame: cast
        hidden = F.silu(self.gate(self.norm(x))) * self.up(self.norm(x))
        if FAULT == "fp8":
            hidden = (hidden * 4000).to(E4M3).half() / 4000  # blame: fp8
        return x + self.down(hidden)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, step):
        ids = torch.randint(50, (2, 16))
        logits = self.head(self.blocks(self.tokens(ids))).flatten(0, 1)
        if FAULT == "log":
            chance = (logits * 9).softmax(-1)
            return -chance.log().gather(1, ids.view(-1, 1)).float().mean()  # blame: log
        return F.cross_entropy(logits, ids.flatten())  # blame: unscaled


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Linear(8, 10)

    def forward(self, step):
        images = torch.randn(4, 3, 8, 8)
        if FAULT == "data" and step == 2:
            images.numpy()[0, 0, 0, 0] = float("nan")
        x = self.stem(images)  # blame: data
        x = (x + self.block(x)).mean((2, 3))
        if FAULT == "root":
            x = (x - x.detach()).square().sqrt() + x  # blame: root
        if FAULT == "gradient":
            x = x * 1e-3
            x = x * 6e4  # blame: gradient
        loss = F.cross_entropy(self.head(x), torch.arange(4))
        return loss * 2000 if FAULT == "gradient" else loss


if __name__ == "__main__":
    torch.manual_seed(0)
    model = ResNet() if FAULT in ("data", "root", "gradient") else Decoder()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    is_scaled = FAULT not in ("gradient", "unscaled")
    scaler = torch.amp.GradScaler("cpu", 2.0**23 if FAULT == "none" else 1024, enabled=is_scaled)
    for step in range(10**6):
        with torch.autocast("cpu", torch.float16):
            loss = model(step) * (1e-6 if FAULT == "unscaled" else 1)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
