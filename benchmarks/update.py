"""The cost of a Monitor update beside an epoch of the sample: python -m benchmarks.update"""

import time
from statistics import median

import torch
from threadpoolctl import threadpool_limits

import specstop
from experiments.config import SAMPLE, configurations
from experiments.train import DATA, Trainer

EPOCHS = 15


def main() -> None:
    torch.set_num_threads(1)
    trainer = Trainer(configurations()[SAMPLE], DATA)
    monitor = specstop.Monitor(trainer.model)
    epochs, updates = [], []
    with threadpool_limits(1):
        for epoch in range(1, EPOCHS + 1):
            started = time.perf_counter()
            trainer.train_epoch()
            trained = time.perf_counter()
            monitor.update(epoch)
            updates.append(time.perf_counter() - trained)
            epochs.append(trained - started)
    update, epoch_time = median(updates), median(epochs)
    print(f"update {1000 * update:.1f} ms, epoch {epoch_time:.2f} s: {update / epoch_time:.2%}")


if __name__ == "__main__":
    main()
