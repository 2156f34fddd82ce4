"""Bid shading and exchange choice for buyers in first-price ad auctions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bidshade.api.export import export_model
    from bidshade.api.replay import ReplayResult, replay
    from bidshade.api.train import train
    from bidshade.api.tune import TuneResult, tune
    from bidshade.budgeting.budget import Budget
    from bidshade.core.errors import InputError
    from bidshade.export.scorer import Scorer
    from bidshade.logs.reader import read_log
    from bidshade.routing.buyer import Buyer, Purchase
    from bidshade.routing.paths import Offer
    from bidshade.routing.router import Choice, Router
    from bidshade.shading.bids import Bid, Bids
    from bidshade.shading.candidates import Candidate
    from bidshade.shading.limits import Limits
    from bidshade.shading.shader import Shader

__all__ = [
    "Bid", "Bids", "Budget", "Buyer", "Candidate", "Choice", "InputError", "Limits", "Offer", "Purchase",
    "ReplayResult", "Router", "Scorer", "Shader", "TuneResult", "export_model", "read_log", "replay",
    "train", "tune",
]  # fmt: skip

# Loaded on first use, so that `bidshade --help` does not wait for numba.
_LAZY_IMPORTS = {
    "bidshade.api.export": ("export_model",),
    "bidshade.api.replay": ("ReplayResult", "replay"),
    "bidshade.api.train": ("train",),
    "bidshade.api.tune": ("TuneResult", "tune"),
    "bidshade.budgeting.budget": ("Budget",),
    "bidshade.core.errors": ("InputError",),
    "bidshade.export.scorer": ("Scorer",),
    "bidshade.logs.reader": ("read_log",),
    "bidshade.routing.buyer": ("Buyer", "Purchase"),
    "bidshade.routing.paths": ("Offer",),
    "bidshade.routing.router": ("Choice", "Router"),
    "bidshade.shading.bids": ("Bid", "Bids"),
    "bidshade.shading.candidates": ("Candidate",),
    "bidshade.shading.limits": ("Limits",),
    "bidshade.shading.shader": ("Shader",),
}


def __getattr__(name: str) -> Any:
    for module_name, names in _LAZY_IMPORTS.items():
        if name in names:
            return getattr(import_module(module_name), name)
    raise AttributeError(f"module 'bidshade' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
