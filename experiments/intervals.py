"""What it does to the bootstrap that eigenvalues repel: python -m experiments.intervals

Independent matrices of one law show how much α really varies. Independent draws from their pooled
eigenvalues are what the bootstrap takes a spectrum for.
"""

import numpy as np

from specstop.spectral.bootstrap import blocks, replicate, summary
from specstop.spectral.spectrum import Floats, eigenvalues
from specstop.spectral.tail import fit_tail

WIDTH, MATRICES, REPLICATES = 400, 100, 200


def row(name: str, spectra: list[Floats]) -> str:
    alphas, widths, ps = [], [], []
    for seed, spectrum in enumerate(spectra):
        fit = fit_tail(spectrum)
        drawn = [
            replicate(block)[1] for block in blocks(0, spectrum, fit, (False, 10, seed), REPLICATES)
        ]
        found = summary(np.concatenate(drawn), fit, seed)
        alphas.append(fit.alpha)
        widths.append(found.alpha[1] - found.alpha[0])
        ps.append(found.p)
    spread = np.ptp(np.quantile(alphas, [0.025, 0.975]))
    figures = (f"{value:.2f}" for value in (spread, np.median(widths), np.median(ps)))
    return f"| {name} | {' | '.join(figures)} | {np.mean(np.array(ps) < 0.1):.0%} |"


def main() -> None:
    rng = np.random.default_rng(0)
    laws = {
        "Gaussian entries": lambda: rng.normal(size=(WIDTH, WIDTH)),
        "Student's t entries, 3 degrees": lambda: rng.standard_t(3, (WIDTH, WIDTH)),
        "A product with an inverse": lambda: np.linalg.solve(*rng.normal(size=(2, WIDTH, WIDTH))),
    }
    for name, draw in laws.items():
        spectra = [eigenvalues(draw()) for _ in range(MATRICES)]
        print(row(name, spectra))
        pooled = np.concatenate(spectra)
        print(
            row(
                "the same, drawn independently",
                [np.sort(rng.choice(pooled, WIDTH, replace=False)) for _ in spectra],
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
