"""The autocast state of a thread, as a value."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fxcast.codegen.formats import dtype_name
from fxcast.passes import compat


@dataclass(frozen=True)
class Precision:
    """The dtype that autocast uses on each device type where it is on."""

    dtypes: tuple[tuple[str, torch.dtype], ...] = ()

    def on(self, device: str) -> torch.dtype | None:
        return dict(self.dtypes).get(device)

    def __str__(self) -> str:
        return ", ".join(f"{device} {dtype_name(dtype)}" for device, dtype in self.dtypes) or "off"


OFF = Precision()


@dataclass(frozen=True)
class ThreadState:
    """All that entering and leaving regions changes."""

    devices: tuple[tuple[str, bool, torch.dtype], ...]
    cache_enabled: bool
    depth: int

    @classmethod
    def current(cls) -> "ThreadState":
        devices = tuple(
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in compat.autocast_devices()
        )
        return cls(devices, torch.is_autocast_cache_enabled(), region_depth())

    @property
    def precision(self) -> Precision:
        return Precision(tuple((device, dtype) for device, on, dtype in self.devices if on))

    def disabled(self) -> "ThreadState":
        """This state with autocast off everywhere."""
        devices = tuple((device, False, dtype) for device, _, dtype in self.devices)
        return replace(self, devices=devices)

    def at_depth(self, depth: int) -> "ThreadState":
        return replace(self, depth=depth)

    def apply(self) -> None:
        for device, enabled, dtype in self.devices:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.cache_enabled)
        missing = self.depth - region_depth()
        step = torch.autocast_increment_nesting if missing > 0 else torch.autocast_decrement_nesting
        for _ in range(abs(missing)):
            step()


def region_depth() -> int:
    """How many regions the thread is inside."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextlib.contextmanager
def preserving_autocast() -> Iterator[None]:
    """Undo whatever the body does to the thread's autocast state."""
    state = ThreadState.current()
    try:
        yield
    finally:
        state.apply()
