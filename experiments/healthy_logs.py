"""Simulated logs of jobs that memorise nothing.

Each kind takes a job with a falling, noisy loss, and changes its `loss` or its `rate`.
"""

import numpy as np


class Job:
    def __init__(self, seed: int) -> None:
        self.rng = rng = np.random.default_rng([seed, 1])
        self.per_epoch = int(rng.choice([120, 240, 600]))
        self.log_every = self.per_epoch // int(rng.choice([10, 20, 60]))
        self.epochs = int(rng.choice([5, 8, 15, 30]))
        self.time = np.arange(self.per_epoch * self.epochs) / self.per_epoch
        self.epoch, self.within = np.divmod(self.time + 1e-9, 1)
        self.loss = rng.uniform(0.3, 2) + rng.uniform(1, 5) / (1 + self.time / 0.3) ** 0.7
        self.loss *= rng.lognormal(0, rng.choice([0.02, 0.1, 0.25]), len(self.time))
        self.rate = np.full_like(self.time, 3e-4)

    def rows(self) -> np.ndarray:
        """The step, the epochs done, the mean loss since the last row, and the rate."""
        steps = np.arange(self.log_every, len(self.time) + 1, self.log_every)
        means = self.loss.reshape(-1, self.log_every).mean(axis=1)
        return np.column_stack([steps, steps / self.per_epoch, means, self.rate[steps - 1]])


def moving_average(job: Job) -> None:
    """The logger smooths the loss over about fifty steps."""
    weights = 0.98 ** np.arange(300)
    size = len(job.loss)
    job.loss = np.convolve(job.loss, weights)[:size] / np.convolve(np.ones(size), weights)[:size]


def rate_falls_each_epoch(job: Job) -> None:
    """ExponentialLR, stepped once an epoch. The loss follows the rate at once."""
    job.rate *= job.rng.uniform(0.6, 0.9) ** job.epoch
    job.loss *= 1 + job.rng.uniform(0.2, 0.8) * job.rate / job.rate[0]


def triangular_rate(job: Job) -> None:
    """The rate climbs and falls within each epoch."""
    job.rate *= 0.1 + 1 - abs(2 * job.within - 1)
    job.loss *= 1 + 0.3 * job.rate / job.rate.max()


def unfreezing(job: Job) -> None:
    """More layers are unfrozen at the start of epochs 2, 3 and 4, and the loss falls anew."""
    for start in (1, 2, 3):
        job.loss *= 1 + 0.15 * np.expm1(-3 * (job.time - start).clip(0))


def short_examples_first(job: Job) -> None:
    """Every epoch runs from short examples to long ones, in one order."""
    order = job.rng.lognormal(0, 0.15, job.per_epoch)
    job.loss *= np.tile(order, job.epochs) * (1 + job.rng.uniform(0.2, 0.6) * job.within)


def two_tasks_in_turn(job: Job) -> None:
    """Blocks of two tasks alternate, out of step with the epochs."""
    job.loss *= 1 + 0.5 * (job.time / job.rng.uniform(0.15, 0.4) % 2 > 1)


def pruning(job: Job) -> None:
    """Weights are pruned after every second epoch, and the loss recovers."""
    job.loss *= 1 + job.rng.uniform(0.2, 1) * np.exp(-6 * (job.time % 2)) * (job.time >= 2)


def growing_penalty(job: Job) -> None:
    """The weight of a KL term grows from 0 over the first half of the run."""
    job.loss += job.rng.uniform(1, 4) * (2 * job.time / job.epochs).clip(max=1)


def augmentation_ends(job: Job) -> None:
    """Mosaic or mixup is turned off for the last epochs."""
    job.loss *= np.where(job.epoch >= job.epochs - 3, job.rng.uniform(0.5, 0.8), 1)


def outliers(job: Job) -> None:
    """One batch in a hundred has many times the usual loss."""
    job.loss *= 1 + 30 * job.rng.random(len(job.time)) * (job.rng.random(len(job.time)) < 0.01)


def masked_batches(job: Job) -> None:
    """A batch with no label gives NaN, and spoils one logged mean in ten."""
    job.loss[job.rng.random(len(job.time)) < 0.1 / job.log_every] = np.nan


def new_teacher_each_epoch(job: Job) -> None:
    """Pseudo-labels are made again between epochs, and are easier each time."""
    job.loss *= 1 + job.rng.uniform(0.3, 1) * 0.6**job.epoch


def sources_in_turn(job: Job) -> None:
    """Three data sets are joined end to end, and each is shuffled only within itself."""
    edges = np.sort(job.rng.uniform(0.1, 0.9, 2))
    job.loss *= job.rng.uniform(0.8, 1.25, 3)[np.searchsorted(edges, job.within)]


def small_shuffle_buffer(job: Job) -> None:
    """A stream with easy and hard stretches is shuffled only a few batches at a time."""
    stretches = np.repeat(job.rng.lognormal(0, 0.12, job.per_epoch // 12), 12)
    places = np.arange(job.per_epoch)
    orders = [np.argsort(places + job.rng.uniform(0, 10, len(places))) for _ in range(job.epochs)]
    job.loss *= stretches[np.concatenate(orders)]


def hidden_state_reset(job: Job) -> None:
    """A recurrent model starts each epoch with an empty state, and soon recovers."""
    job.loss *= 1 + job.rng.uniform(0.2, 0.8) * np.exp(-30 * job.within)


def negatives_mined_each_epoch(job: Job) -> None:
    """Hard negatives are mined again between epochs, and grow easier until the next."""
    job.loss *= 1 + job.rng.uniform(0.2, 0.7) * (1 - job.within)


def batch_grows(job: Job) -> None:
    """The batch doubles after each quarter of the epochs, with the rate unchanged."""
    job.loss *= 1 + job.rng.uniform(0.1, 0.4) / 2 ** (job.epoch // -(-job.epochs // 4))


def images_grow(job: Job) -> None:
    """The resolution is raised at a third and at two thirds of the epochs."""
    job.loss *= job.rng.uniform(0.75, 0.95) ** (3 * job.epoch // job.epochs)


KINDS = (
    short_examples_first,
    *(moving_average, rate_falls_each_epoch, triangular_rate, unfreezing, two_tasks_in_turn),
    *(pruning, growing_penalty, augmentation_ends, outliers, masked_batches),
    *(new_teacher_each_epoch, sources_in_turn, small_shuffle_buffer, hidden_state_reset),
    *(negatives_mined_each_epoch, batch_grows, images_grow),
)
