"""One rank of a job whose default group is NCCL's, and in which the first rank leads.

python -m tests.targets.cuda.job SCENE STORE RANK SIZE
"""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist

import fxvae
from tests.models.served import Vae, latent
from tests.targets.cuda import device


def decode(vae, handle, z):
    """The job's own collectives go on before and after the leader's calls."""
    dist.all_reduce(z)
    if dist.get_rank():
        handle.serve()
    else:
        with handle:
            for _ in range(2):
                assert vae.decode(z).sample.device == z.device
    assert handle.was_split
    dist.all_reduce(z)
    dist.destroy_process_group()


def leader_dies_in_a_collective(vae, handle, z):
    """A follower launches the collectives of a second call, which then wait for the leader."""
    store = dist.group.WORLD.get_group_store()
    rank, followers = dist.get_rank(), range(1, dist.get_world_size())
    if rank == 0:
        vae.decode(z)
        store.set("warm", "")
        store.wait([f"ready {each}" for each in followers])
        handle.submit(z)
        store.wait([f"stuck {each}" for each in followers])
        os.kill(os.getpid(), signal.SIGKILL)
    serving = threading.Thread(target=handle.serve, daemon=True)
    serving.start()
    store.wait(["warm"])
    with device.collectives_waiting():
        store.set(f"ready {rank}", "")
        device.wait_until(lambda: device.waiting_communicators() == 2)
        store.set(f"stuck {rank}", "")
        device.wait_until(lambda: not (serving.is_alive() or device.waiting_communicators()), 30)


def leader_dies_while_opening(vae, handle, z):
    if dist.get_rank() == 0:
        log = device.Log()
        handle.submit(z)
        device.wait_until(lambda: any(call.rank for call in log.calls("open")))
        os.kill(os.getpid(), signal.SIGKILL)
    with device.opening_hangs():
        handle.serve()


@torch.no_grad()
def main(scene, store, rank, size):
    own = torch.device("cuda", rank)
    torch.cuda.set_device(own)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=size, device_id=own)
    vae, computes = Vae().to(own), scene is not leader_dies_in_a_collective
    # A follower that hashes its weights would wait for the device before it launches the graph.
    options = {"compiler": "eager", "weight_cache": "checked" if computes else "frozen"}
    handle = fxvae.parallelize(vae, inputs="leader", leader_computes=computes, **options)
    scene(vae, handle, latent().to(own))
    print("done")


if __name__ == "__main__":
    main(globals()[sys.argv[1]], sys.argv[2], *map(int, sys.argv[3:]))
