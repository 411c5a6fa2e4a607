"""Which devices the scheduler gave to a step."""

from collections.abc import Sequence

from jobacct.collector.gpu.device_program import verdict
from jobacct.collector.gpu.driver import Card


def allocated(cards: Sequence[Card], given: Sequence[str] | None, program: bytes | None) -> list[str] | None:
    """Their uuids, or None if nobody knows. Slurm's device `program` decides for the whole GPUs that it names."""
    # Indexes count one maker's GPUs. NVIDIA's come first, since an AMD processor may have a small one built in.
    gpus = [(card, device.gpu) for card in cards if card.major == cards[0].major for device in card.devices]
    verdicts = {
        gpu.uuid: allows
        for card, gpu in gpus
        if program and gpu.minor is not None and (allows := verdict(program, card.major, gpu.minor)) is not None
        if gpu.uuid == card.uuid
    }
    is_split = any(gpu.uuid != card.uuid for card, gpu in gpus)
    if given is None and (is_split or not verdicts):
        return None
    words, found = set(given or ()), []
    # Inside a confined job the driver shows only the job's GPUs, and counts them from 0.
    shows_only_them = len(words) == len(gpus) and all(word.isdecimal() for word in words)
    for position, (_, gpu) in enumerate(gpus):
        is_named = shows_only_them or gpu.uuid in words or str(position if is_split else gpu.index) in words
        found += [gpu.uuid] * verdicts.get(gpu.uuid, is_named and (is_split or not verdicts))
    return found
