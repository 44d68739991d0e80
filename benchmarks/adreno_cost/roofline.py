"""The roofline: from counts to microseconds. Every constant of the model is in `Gpu`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from .ir3 import Shader
from .isa import NO_IMAGE, Block, Event
from .launch import Memory
from .walk import Profile


@dataclass(frozen=True)
class Gpu:
    """Rates are per clock per shader processor (SP), and latencies are in clocks."""

    gpu_id: int = 740
    chip_id: int = 0x43050A01
    processors: int = 6
    megahertz: float = 680
    dram_gb_per_s: float = 67
    launch_us: float = 5
    full_lanes: int = 256
    half_lanes: int = 512
    texels: int = 16
    texel_bytes: int = 128  # 16 fp16 texels; fp32 texels come at half the rate
    buffer_requests: int = 8  # half the texture path, as ArchProbe measured on an a640
    buffer_bytes: int = 64
    # Assumed, with no measurement behind them:
    special_lanes: int = 32
    local_requests: int = 32
    local_bytes: int = 128
    schedulers: int = 4  # one wave can use only its own scheduler's share of the lanes
    register_files: int = 2  # each holds the number of waves that Mesa reports
    memory_latency: int = 128
    local_latency: int = 32  # also of a barrier
    overlapped_loads: int = 4  # a wave waits once per this many loads of a block


GPUS = {
    730: Gpu(730, 0x07030001, processors=4, megahertz=818, dram_gb_per_s=51),
    740: Gpu(),
    750: Gpu(750, 0x43051401, megahertz=903, dram_gb_per_s=77),
}
PER_WAVE = ("half", "full", "special", "nop", "barrier")
PIPES = {
    "half": "alu",
    "full": "alu",
    "special": "special",
    "texel": "texture",
    "load": "buffer",
    "store": "buffer",
    "image_store": "buffer",
    "private_load": "buffer",
    "private_store": "buffer",
    "local_load": "local",
    "local_store": "local",
}


@dataclass(frozen=True)
class Cost:
    microseconds: float
    limit: str
    bounds: dict[str, float]  # microseconds, if each resource were the only one
    counts: dict[str, float]  # for the whole launch; issue slots count every lane of a wave, busy or not
    dram_bytes: float
    registers: int
    wave_size: int
    waves: int
    resident_waves: int  # per SP


def clocks(gpu: Gpu, event: Event) -> float:
    """For how long one lane's event occupies its pipe."""
    if event.kind in PER_WAVE:
        return 1 / {"half": gpu.half_lanes, "full": gpu.full_lanes, "special": gpu.special_lanes}[event.kind]
    requests, size = {
        "texture": (gpu.texels, gpu.texel_bytes),
        "buffer": (gpu.buffer_requests, gpu.buffer_bytes),
        "local": (gpu.local_requests, gpu.local_bytes),
    }[PIPES[event.kind]]
    return max(1 / requests, event.size / size)


def stall(gpu: Gpu, events: Counter[Event]) -> float:
    """Clocks that a wave spends waiting in one run of a block; other waves can work meanwhile."""

    def waits(*kinds: str) -> float:
        loads = sum(n for event, n in events.items() if event.kind in kinds)
        return loads and max(1, loads / gpu.overlapped_loads)

    return (
        waits("texel", "load", "private_load") * gpu.memory_latency
        + events[Event("nop")]
        + (waits("local_load") + events[Event("barrier")]) * gpu.local_latency
    )


def unique_bytes(traffic: Counter[int], images: list[Memory | None], buffers: list[Memory | None]) -> float:
    """The arguments' bytes, but no more than the kernel asks for. `traffic` is by `Event.image`."""
    by_handle: Counter[int] = Counter()
    for i, image in enumerate(images):
        if image:
            by_handle[image.handle] = min(image.size, by_handle[image.handle] + traffic[i])
    return by_handle.total() + min(traffic[NO_IMAGE], sum({x.handle: x.size for x in buffers if x}.values()))


def price(
    gpu: Gpu,
    shader: Shader,
    blocks: list[Block],
    profile: Profile,
    images: list[Memory | None],
    buffers: list[Memory | None],
) -> Cost:
    sampled, waves_per_group = profile.wave_runs.shape[1:]
    busy = {pipe: np.zeros((sampled, waves_per_group)) for pipe in PIPES.values()}
    alone = np.zeros((sampled, waves_per_group))  # clocks for a wave that has the SP to itself
    counts: Counter[str] = Counter()
    traffic: Counter[int] = Counter()
    for block, wave_runs, item_runs in zip(blocks, profile.wave_runs, profile.item_runs, strict=True):
        alone += wave_runs * stall(gpu, block.events)
        for event, n in block.events.items():
            if event.image != NO_IMAGE and (image := images[event.image]) and image.texel:
                event = event._replace(size=image.texel)
            lanes = n * (wave_runs * shader.wave_size if event.kind in PER_WAVE else item_runs)
            total = float(lanes.sum()) * profile.groups / sampled
            counts[event.kind] += total
            if event.size:
                counts[event.kind + "_bytes"] += total * event.size
            if event.kind in ("texel", "image_store", "load", "store"):
                traffic[event.image] += total * event.size
            if event.kind in PIPES:
                busy[PIPES[event.kind]] += lanes * clocks(gpu, event)
                alone += lanes * clocks(gpu, event) * (gpu.schedulers if event.kind in PER_WAVE else 1)

    def on_busiest_processor(per_wave: np.ndarray) -> float:
        per_group = per_wave.sum(1)
        return max(per_group.mean() * -(-profile.groups // gpu.processors), per_group.max())

    resident = shader.max_waves * gpu.register_files
    bounds = {pipe: on_busiest_processor(per_wave) for pipe, per_wave in busy.items()}
    bounds["latency"] = max(on_busiest_processor(alone) / resident, alone.max())
    bounds = {name: float(x) / gpu.megahertz for name, x in bounds.items()}
    dram = unique_bytes(traffic, images, buffers)
    bounds["dram"] = dram / gpu.dram_gb_per_s / 1e3
    limit = max(bounds, key=bounds.__getitem__)
    return Cost(
        microseconds=gpu.launch_us + bounds[limit],
        limit=limit,
        bounds=bounds,
        counts=dict(+counts),
        dram_bytes=dram,
        registers=shader.registers,
        wave_size=shader.wave_size,
        waves=profile.groups * waves_per_group,
        resident_waves=resident,
    )
