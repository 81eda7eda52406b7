"""Draws the predicted scaling of two production jobs to docs/scaling.svg: `make scaling`."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

from fxvae.cli.models.presets import PRESETS
from fxvae.driver.plan import partition
from fxvae.options import Options
from fxvae.report.explanation import Explanation
from tests.splitting import skip, visit_graphs

#: Later frames repeat the third, so a short clip scales as a long one does.
JOBS = {
    "Wan 2.1, 1280×720, 17 frames": ("wan2.1", (1, 16, 5, 90, 160)),
    "FLUX, 4096×4096": ("flux", (1, 16, 512, 512)),
}
RANKS = (1, 2, 4, 8, 16, 32, 64)


def predict(preset, shape):
    """Seconds and peak bytes on each number of ranks, from one trace."""
    vae, found = torch.nn.Module.to(PRESETS[preset].empty(), "meta", torch.bfloat16), []

    def visit(source, values):
        for ranks in RANKS:
            plan = Explanation([planned := partition(source, values, ranks, Options())])
            found.append((plan.seconds, max(plan.peak_memory)))
            print(f"{preset} on {ranks}: {found[-1][0]:.4f} s, {found[-1][1] / 2**30:.2f} GiB")
        return skip(planned, source, values)

    visit_graphs(vae.decode, [torch.empty(shape, dtype=torch.bfloat16, device="meta")], visit)
    return zip(*found, strict=True)


def main():
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fxvae"})
    figure, (speed, memory) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    speed.plot(RANKS, RANKS, ":", color="grey", label="ideal")
    for label, job in JOBS.items():
        seconds, peaks = predict(*job)
        speed.plot(RANKS, [seconds[0] / each for each in seconds], "o-", label=label)
        memory.plot(RANKS, [each / 2**30 for each in peaks], "o-")
    for axes, title in ((speed, "Predicted speed-up"), (memory, "Predicted GiB per rank")):
        axes.set(title=title, xlabel="ranks")
        axes.loglog(base=2)
        axes.set_xticks(RANKS)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    speed.legend()
    figure.savefig(
        Path(__file__).parents[1] / "docs" / "scaling.svg", metadata={"Date": None, "Creator": None}
    )


if __name__ == "__main__":
    main()
