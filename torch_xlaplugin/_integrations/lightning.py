"""Lightning's accelerator and strategies for the xla device.

The distributions `lightning` and `pytorch_lightning` have the same code and share no class, so
these are derived once for each.
"""

from types import ModuleType
from typing import Any

import torch

from torch_xlaplugin._compat import amp
from torch_xlaplugin._compat.devices import device as device_of_process
from torch_xlaplugin._debug import queries
from torch_xlaplugin._distributed import launcher
from torch_xlaplugin._executor import steps


class Accelerator:
    """The xla device on any platform. Lightning's own `XLAAccelerator` accepts only a TPU."""

    def setup_device(self, device: torch.device) -> None:
        if device.type != "xla":
            raise ValueError(
                f"XLAAccelerator runs on the device xla, but its strategy has {device}."
            )

    def teardown(self) -> None:
        steps.sync(wait=True)

    def get_device_stats(self, device: torch.device | str) -> dict[str, Any]:
        return queries.memory_info()

    @classmethod
    def parse_devices(cls, devices: Any) -> int:
        if str(devices).replace(" ", "") in ("1", "0,", "[0]", "(0,)"):
            return 1
        count = cls.auto_device_count()
        if str(devices).strip() not in ("-1", str(count)):
            raise ValueError(f"devices={devices!r}, but this strategy has {count} to use.")
        return count

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("xla", 0)] * devices  # Each is the only one of its process.

    @staticmethod
    def auto_device_count() -> int:
        return launcher.device_count()

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "xla"


def _on_xla(precision: Any, package: ModuleType) -> Any:
    """Lightning gives `precision="bf16-mixed"` to CUDA on any accelerator that it does not know."""
    if type(precision) is not package.plugins.MixedPrecision or precision.device == "xla":
        return precision
    scaler = None if precision.scaler is None else amp.GradScaler()
    return package.plugins.MixedPrecision(precision.precision, "xla", scaler)


def _patch(package: ModuleType, connector: Any, single_device_strategy: Any) -> None:
    """Lightning puts an unknown accelerator on the CPU, and takes its DDP for CUDA's."""
    choose, find_precision = connector._choose_strategy, connector._check_and_init_precision

    def choose_strategy(self: Any) -> Any:
        is_one = self._num_nodes_flag == 1 and len(self._parallel_devices) <= 1
        if is_one and isinstance(self.accelerator, Accelerator):
            return single_device_strategy()
        return choose(self)

    def choose_precision(self: Any) -> Any:
        found = find_precision(self)
        return _on_xla(found, package) if isinstance(self.accelerator, Accelerator) else found

    connector._choose_strategy = choose_strategy
    connector._check_and_init_precision = choose_precision
    ddp = package.strategies.DDPStrategy
    name = next(name for name in vars(ddp) if name.endswith("determine_ddp_device_ids"))
    device_ids = getattr(ddp, name)
    setattr(ddp, name, lambda self: None if self.root_device.type == "xla" else device_ids(self))


def derive(pl: ModuleType, fabric: ModuleType, module: str) -> tuple[type, type, type, type]:
    """Defines two accelerators, the Trainer's strategy and Fabric's, as classes of `module`."""
    accelerator: Any = pl.accelerators.Accelerator
    for_trainer: Any = pl.strategies.SingleDeviceStrategy
    for_fabric: Any = fabric.strategies.SingleDeviceStrategy

    class XLAAccelerator(Accelerator, accelerator):
        __doc__ = Accelerator.__doc__

    class _OneDevice(XLAAccelerator):
        @staticmethod
        def auto_device_count() -> int:
            return 1

    class XLAStrategy(for_trainer):
        """For `Trainer(strategy=XLAStrategy())`. Each batch is one step."""

        def __init__(self) -> None:
            super().__init__(device_of_process(), _OneDevice())

        @for_trainer.precision_plugin.setter
        def precision_plugin(self, plugin: Any) -> None:
            self._precision_plugin = _on_xla(plugin, pl)

        def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
            # Every loop passes here, after all the hooks and the logging of the batch before.
            steps.sync()
            return super().batch_to_device(*args, **kwargs)

    class FabricXLAStrategy(for_fabric):
        """For `Fabric(strategy=FabricXLAStrategy())`. Each `optimizer.step()` ends a step."""

        def __init__(self) -> None:
            super().__init__(device_of_process(), _OneDevice())

        @for_fabric.precision.setter
        def precision(self, plugin: Any) -> None:
            self._precision = _on_xla(plugin, fabric)

        def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
            result = super().optimizer_step(*args, **kwargs)
            steps.sync()
            return result

    _patch(pl, pl.trainer.connectors.accelerator_connector._AcceleratorConnector, XLAStrategy)
    _patch(fabric, fabric.connector._Connector, FabricXLAStrategy)
    for derived in (XLAAccelerator, _OneDevice, XLAStrategy, FabricXLAStrategy):
        derived.__module__, derived.__qualname__ = module, derived.__name__  # For pickle.
    return XLAAccelerator, _OneDevice, XLAStrategy, FabricXLAStrategy
