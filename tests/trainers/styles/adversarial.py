"""In the style of PyTorch's DCGAN example: two models and optimizers, and a seed that is drawn."""

import os
import random
import sys

import reknit.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

LATENT, EPOCHS = 6, 4

reknit.torch.init()
images = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
torch.manual_seed(random.randint(1, 10000))
dataset = TensorDataset(images)
dataloader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset))


def initialize(layer):
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        layer.weight.data.normal_(0, 0.02)
    elif isinstance(layer, nn.BatchNorm2d):
        layer.weight.data.normal_(1, 0.02)


widen = nn.ConvTranspose2d(LATENT, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)
generator = nn.Sequential(*widen, nn.ConvTranspose2d(8, 1, 4, 2, 1, bias=False), nn.Tanh())
narrow = nn.Conv2d(1, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, True)
critic = nn.Sequential(*narrow, nn.Conv2d(8, 1, 4, bias=False), nn.Sigmoid(), nn.Flatten(0))
generator = reknit.torch.DDP(generator.apply(initialize))
critic = reknit.torch.DDP(critic.apply(initialize))
criterion = nn.BCELoss()
fixed_noise = torch.randn(4, LATENT, 1, 1)
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.999))

pictures, losses, iters = [], [], 0
state = reknit.torch.State(generator, critic, generator_optimizer, critic_optimizer)
for epoch in state.epochs(EPOCHS):
    for i, (real,) in enumerate(state.batches(dataloader), 0):
        critic.zero_grad()
        label = torch.full((len(real),), 1.0)
        on_real = criterion(critic(real), label)
        on_real.backward()
        fake = generator(torch.randn(len(real), LATENT, 1, 1))
        on_fake = criterion(critic(fake.detach()), label.fill_(0))
        on_fake.backward()
        critic_optimizer.step()

        generator.zero_grad()
        fooled = criterion(critic(fake), label.fill_(1))
        fooled.backward()
        generator_optimizer.step()

        losses.append(((on_real + on_fake).item(), fooled.item()))
        print(f"[{epoch}/{EPOCHS}][{i}/{len(dataloader)}] {losses[-1]}")
        if iters % 3 == 0:
            with torch.no_grad():
                pictures.append(generator(fixed_noise))
        iters += 1
    if dist.get_rank() == 0:
        torch.save(generator.state_dict(), os.path.join(sys.argv[1], f"generator-{epoch}.pth"))
