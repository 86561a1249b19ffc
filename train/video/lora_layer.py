"""The layer that a LoRA trains. Importing this needs peft."""

from typing import Any

from peft.tuners import lora
from torch import Tensor


class LoraLinear(lora.Linear):  # type: ignore[name-defined]
    """peft's layer, with its scale between the factors.

    peft scales their product, which costs the backward pass a copy of the output's whole gradient.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or self.merged or self.active_adapters != ["default"]:
            return super().forward(x, *args, **kwargs)
        return self.base_layer(x) + self.lora_B["default"](self.lora_A["default"](x) * self.scaling["default"])
