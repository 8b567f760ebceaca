"""In the style of PyTorch's ImageNet example: functions, meters, a global, and loader workers."""

import argparse
import os
import random
import shutil
import time

import reknit.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

best_acc1 = 0


class Images(Dataset):
    def __init__(self, count, augment):
        self.images = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(count))
        self.augment = augment

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        label = int(image.mean((1, 2)).argmax())
        if self.augment:
            image = image.flip(2) if random.random() < 0.5 else image
            image = image.roll(int(torch.randint(3, ())), 1)
        return image, label


class AverageMeter:
    def __init__(self, name):
        self.name, self.sum, self.count = name, 0, 0

    def update(self, value, count=1):
        self.sum += value * count
        self.count += count

    def all_reduce(self):
        both = torch.tensor([self.sum, self.count], dtype=torch.float32)
        dist.all_reduce(both)
        self.sum, self.count = both.tolist()

    def __str__(self):
        return f"{self.name} {self.sum / max(self.count, 1):.3f}"


class ProgressMeter:
    def __init__(self, batches, meters, prefix):
        self.batches, self.meters, self.prefix = batches, meters, prefix

    def display(self, batch):
        print(f"{self.prefix} [{batch}/{self.batches}]", *self.meters)


def accuracy(output, target):
    with torch.no_grad():
        return 100 * (output.argmax(1) == target).float().mean()


def train(loader, model, criterion, optimizer, epoch, args, state):
    batch_time, losses, top1 = map(AverageMeter, ("Time", "Loss", "Acc@1"))
    progress = ProgressMeter(len(loader), [batch_time, losses, top1], f"Epoch {epoch}")
    model.train()
    end = time.time()
    for i, (images, target) in enumerate(state.batches(loader)):
        output = model(images)
        loss = criterion(output, target)
        losses.update(loss.item(), len(images))
        top1.update(accuracy(output, target), len(images))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        batch_time.update(time.time() - end)
        end = time.time()
        if i % args.print_freq == 0:
            progress.display(i + 1)


def validate(loader, model):
    def run_validate():
        with torch.no_grad():
            for images, target in loader:
                top1.update(accuracy(model(images), target), len(images))

    top1 = AverageMeter("Acc@1")
    model.eval()
    run_validate()
    top1.all_reduce()
    return top1.sum / top1.count


def main_worker(args):
    global best_acc1
    reknit.torch.init()
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.AdaptiveAvgPool2d(1)
    model = reknit.torch.DDP(nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)))
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    training, validation = Images(40, augment=True), Images(16, augment=False)
    sampler = DistributedSampler(training)
    train_loader = DataLoader(training, 4, sampler=sampler, num_workers=args.workers)
    val_loader = DataLoader(validation, 4, sampler=DistributedSampler(validation, shuffle=False))

    state = reknit.torch.State(model, optimizer, scheduler)
    for epoch in state.epochs(args.epochs, start=args.start_epoch):
        sampler.set_epoch(epoch)
        train(train_loader, model, criterion, optimizer, epoch, args, state)
        acc1 = validate(val_loader, model)
        scheduler.step()
        is_best, best_acc1 = acc1 > best_acc1, max(acc1, best_acc1)
        if dist.get_rank() == 0:
            path = os.path.join(args.output, "checkpoint.pth")
            torch.save({"epoch": epoch + 1, "model": model.state_dict(), "best": best_acc1}, path)
            if is_best:
                shutil.copyfile(path, os.path.join(args.output, "best.pth"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("output")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--start-epoch", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--print-freq", type=int, default=2)
    parser.add_argument("--lr", type=float, default=0.1)
    main_worker(parser.parse_args())
