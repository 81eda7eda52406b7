"""Where the time of a warm decode goes, on two CPU ranks with default options: `make profile`."""

import statistics
import time
from collections import Counter
from functools import partial

import torch

from bench.presets import LATENTS, build_preset
from bench.rank_pool import RankPool, seconds_of
from fxvae.ir.fingerprint import Hasher
from fxvae.targets.schedule import executor

ROUNDS = 7
#: A step belongs to the first kind that has a part of its name.
KINDS = {
    "Winograd kernel": ["convolve"],
    "Direct convolutions": ["convolution"],
    "Attention and matrix products": ["attention", "linear", "mm"],
    "Fused kernels": ["Launch"],
    "Copies": ["copy_"],
    "Collectives, and waiting for the other rank": ["all_", "wait_tensor"],
    "Weight check": ["hash"],
}
REST, WHOLE = "All else", "The whole call"


class Profiler:
    """It times each step of a schedule."""

    def __init__(self, device):
        self.device, self.seconds = device, Counter()
        bind, start = executor._Frame._step, Hasher.start

        def timed_step(frame, action, step):
            name = getattr(step.action, "__name__", type(step.action).__name__)
            return partial(self._timed, name, bind(frame, action, step))

        executor._Frame._step = timed_step
        Hasher.start = lambda *args: self._timed("hash", start, *args)

    def _timed(self, name, call, /, *args, **kwargs):
        start, result = time.perf_counter(), call(*args, **kwargs)
        kind = next((kind for kind, parts in KINDS.items() if any(p in name for p in parts)), REST)
        self.seconds[kind] += time.perf_counter() - start
        return result

    def profile(self, preset):
        decode = torch.compile(build_preset(preset).decode, backend="vae_pp")
        latent = torch.randn(LATENTS[preset], generator=torch.Generator().manual_seed(0))
        rounds = []
        for _ in range(1 + ROUNDS):
            self.seconds = spent = Counter()
            whole = seconds_of(lambda: decode(latent), self.device)
            spent.update({REST: whole - spent.total(), WHOLE: whole})
            rounds.append(spent)
        return rounds[1:]


def main():
    columns = []
    for preset in LATENTS:
        with RankPool(Profiler, 2, "cpu") as pool:
            columns.append([each for rank in pool.call("profile", preset) for each in rank])
    print(f"| Share of a rank's time | {' | '.join(LATENTS)} |")
    for kind in (*KINDS, REST):
        shares = (statistics.mean(each[kind] / each[WHOLE] for each in own) for own in columns)
        print(f"| {kind} | {' | '.join(f'{share:.0%}' for share in shares)} |")
    wholes = (statistics.median(each[WHOLE] for each in own) for own in columns)
    print(f"| {WHOLE} | {' | '.join(f'{seconds:.2f} s' for seconds in wholes)} |")


if __name__ == "__main__":
    main()
