"""The optimizers, with PyTorch's formulas and defaults."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from libnodes.errors import InputError
from libnodes.expression import Expr, call
from transforms.training.update import WEIGHTS


def checked(name: str, value: Any, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" to below {below:g}"
        raise InputError(f"`{name}` must be a number from 0{limit}, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, as ``torch.optim.SGD``. Raises :class:`shoal.Error` for a setting out of range."""

    lr: float = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            checked(name, getattr(self, name))
        if self.nesterov and not self.momentum:
            raise InputError("`nesterov` needs a momentum. Give one, such as momentum=0.9.")

    @property
    def _moments(self) -> list[str]:
        return ["velocity"] if self.momentum else []

    def _settings(self, lr: float, step: int) -> dict[str, float]:
        ahead = {"own": 1.0, "ahead": self.momentum} if self.nesterov else {"own": 0.0, "ahead": 1.0}
        return {"lr": lr, "momentum": self.momentum, "decay": self.weight_decay, **ahead}

    def _update(self, old: Mapping[str, Expr], gradient: Expr, setting: Callable[[str], Expr]) -> dict[str, Expr]:
        gradient += setting("decay") * old[WEIGHTS]
        if not self.momentum:
            return {WEIGHTS: old[WEIGHTS] - setting("lr") * gradient}
        velocity = setting("momentum") * old["velocity"] + gradient
        direction = setting("own") * gradient + setting("ahead") * velocity
        return {WEIGHTS: old[WEIGHTS] - setting("lr") * direction, "velocity": velocity}


@dataclass(frozen=True)
class Adam:
    """Adam, as ``torch.optim.Adam``; with ``decoupled_weight_decay``, AdamW. Raises as :class:`SGD` does."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            checked(name, getattr(self, name))
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"`betas` must be two numbers, such as (0.9, 0.999), not {self.betas!r}.")
        for beta in self.betas:
            checked("betas", beta, below=1)

    @property
    def _moments(self) -> list[str]:
        return ["first_moment", "second_moment"]

    def _settings(self, lr: float, step: int) -> dict[str, float]:
        """``step`` counts from 1."""
        first, second = self.betas
        coupled, decoupled = (0.0, self.weight_decay) if self.decoupled_weight_decay else (self.weight_decay, 0.0)
        rates = {"first": 1 - first, "second": 1 - second, "decay": coupled, "kept": 1 - lr * decoupled}
        return rates | {"size": lr / (1 - first**step), "scale": (1 - second**step) ** -0.5, "eps": self.eps}

    def _update(self, old: Mapping[str, Expr], gradient: Expr, setting: Callable[[str], Expr]) -> dict[str, Expr]:
        gradient += setting("decay") * old[WEIGHTS]
        first = old["first_moment"] + setting("first") * (gradient - old["first_moment"])
        second = old["second_moment"] + setting("second") * (gradient * gradient - old["second_moment"])
        change = setting("size") * first / (call("sqrt", second) * setting("scale") + setting("eps"))
        return {WEIGHTS: setting("kept") * old[WEIGHTS] - change, "first_moment": first, "second_moment": second}
