"""Checks and connects the accelerators of a group's ranks, before they compile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import torch
import torch.distributed as dist

from fxvae.errors import GroupError
from fxvae.runtime.sync.consistency import CallSync
from fxvae.runtime.sync.failures import grouped
from fxvae.support._torch.distributed import backend_name, backend_of, open_hccl
from fxvae.support.group_info import GroupInfo

#: The backends that need a device for each rank.
_EXCLUSIVE = ("nccl", "hccl")


def connect(sync: CallSync, group: GroupInfo, device: torch.device) -> None:
    """Refuse ranks that share an accelerator, and open HCCL's communicator.

    By default HCCL waits two minutes for the last rank to open it. Left to torchair, that would
    happen after tracing and planning, which take each rank a different time.
    """
    if group.process_group is None or group.size == 1:
        return
    name = backend_name(group.process_group, device)
    everyone = sync.share(identity_of(device) if name in _EXCLUSIVE else None)
    ranks = dist.get_process_group_ranks(group.process_group)
    try:
        refuse_shared(dict(zip(ranks, everyone, strict=True)))
    except GroupError as error:
        raise sync.common(error) from None
    if name == "hccl" and None not in everyone:
        open_hccl(backend_of(group.process_group, device))


def refuse_shared(identities: Mapping[int, str | None]) -> None:
    """Raise if two ranks have the same device, given the identity of each rank's."""
    users = grouped({rank: identity for rank, identity in identities.items() if identity})
    counts = Counter(identities.values())
    if shared := [f"{ranks} share {what}" for what, ranks in users if counts[what] > 1]:
        raise GroupError(
            f"Each rank needs a device of its own, but {'; '.join(shared)}. Put each rank's model "
            "and input on the device whose index is its LOCAL_RANK. Offloading takes device 0 "
            "unless it is told another: pipe.enable_model_cpu_offload("
            'gpu_id=int(os.environ["LOCAL_RANK"])).'
        )


def identity_of(device: torch.device) -> str:
    """Return a name for the physical device, or an empty one if its driver gives none.

    The index alone would not do: each rank may see one device only, and call it 0.
    """
    describe = getattr(torch.get_device_module(device.type), "get_device_properties", None)
    properties = describe(device.index) if describe else None
    uuid = str(getattr(properties, "uuid", ""))
    return f"{device} (UUID {uuid})" if uuid.strip("0-") else ""
