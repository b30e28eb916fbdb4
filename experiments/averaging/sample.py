"""The held-out loss of the sample run's mean: python -m experiments.averaging.sample

The sample holds only its attention weights, so this trains its recipe again and keeps them all.
"""

from experiments.averaging.score import score_run
from experiments.averaging.train import WORK, complete
from experiments.config import SAMPLE, configurations


def main() -> None:
    config, run = configurations()[SAMPLE], WORK / SAMPLE
    complete(config, run)
    for _, method, loss, accuracy, count, _ in score_run(config, run):
        print(f"{method:10} loss {loss:.3f}, accuracy {accuracy:.1%}, {count} checkpoint(s)")


if __name__ == "__main__":
    main()
