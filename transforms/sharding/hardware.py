"""What the cost model knows of devices and of the links between them."""

from dataclasses import dataclass

from libnodes.errors import InputError


@dataclass(frozen=True)
class Processor:
    """Rates that real kernels sustain, per second. ``launch`` is the least time that an operator takes."""

    flops: float
    half_flops: float
    bandwidth: float
    launch: float
    #: The time of one term of a sum, which follow each other however few the sums are.
    term: float = 0.0


@dataclass(frozen=True)
class Link:
    latency: float
    bandwidth: float


@dataclass(frozen=True)
class Hardware:
    """Ranks to plan for. They need not exist on this machine."""

    name: str
    processors: tuple[Processor, ...]
    within_node: Link
    between_nodes: Link
    ranks_per_node: int
    on_gpu: bool

    @classmethod
    def h100(cls, count: int, nodes: int = 1) -> "Hardware":
        """``count`` H100s in all, with NVLink inside each of ``nodes`` and 400 Gb/s per GPU between them."""
        name = f"{count} x H100" + (f" on {nodes} nodes" if nodes != 1 else "")
        return cls(name, (H100,) * count, Link(8e-6, 300e9), Link(20e-6, 40e9), _per_node(count, nodes), True)

    @classmethod
    def cpus(cls, count: int, threads: int = 1, nodes: int = 1) -> "Hardware":
        """``count`` CPU ranks of ``threads`` threads in all, with 100 Gb/s between ``nodes``."""
        name = f"{count} x CPU of {threads} thread{'s' * (threads != 1)}" + (f" on {nodes} nodes" if nodes != 1 else "")
        return cls(name, (cpu(threads),) * count, Link(5e-6, 3e9), Link(5e-6, 1.5e9), _per_node(count, nodes), False)


#: Between GPUs with no NVLink: the nominal rate of PCIe 4, less what its packets take.
PCIE = Link(15e-6, 24e9)
H100 = Processor(flops=40e12, half_flops=520e12, bandwidth=2.4e12, launch=2.8e-6, term=1.8e-9)


def cpu(threads: int) -> Processor:
    return Processor(flops=100e9 * threads, half_flops=100e9 * threads, bandwidth=12e9 * threads, launch=2e-6)


def _per_node(count: int, nodes: int) -> int:
    if not (isinstance(count, int) and isinstance(nodes, int) and 0 < nodes <= count and count % nodes == 0):
        raise InputError(f"Cannot put {count} devices on {nodes} nodes. Give each node the same, positive number.")
    return count // nodes
