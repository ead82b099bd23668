"""Ranks as Ray actors. Ray places and starts them; commands then go over sockets of our own."""

import os
import secrets
import socket
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from octavo.core.options import EngineOptions
from octavo.executor.placement import Node, describe_shortage, order_ranks, plan_bundles
from octavo.executor.remote import RemoteWorker, without_delay
from octavo.executor.wire import Placement
from octavo.weights.repository import LoadError

_KEY_BYTES = 32
_DEATH_SECONDS = 5
_FORWARDED = "HF_", "NCCL_", "GLOO_", "OCTAVO_CPU_LEVEL"


class RayActors:
    """A `Launcher` that starts each rank as an actor, on the cluster that `join_cluster` found."""

    def __init__(self, options: EngineOptions) -> None:
        self._parallel = options.parallel
        self._cleanup = ExitStack()
        try:
            device = options.device.device
            if device not in ("auto", "cpu", "cuda"):
                raise LoadError(f'Ray chooses the GPUs, so device must be "cuda", not {device!r}')
            on_gpu = device == "cuda" or (device == "auto" and cluster_has_gpus())
            self._resource = "GPU" if on_gpu else "CPU"
            self._amount = 1 if on_gpu else int(os.environ.get("OMP_NUM_THREADS", 1))
            self._start(ray.util.get_current_placement_group() or self._reserve())
        except BaseException:
            self.close()
            raise

    def cause_of_death(self, rank: int) -> str:
        if not ray.is_initialized():
            return "Ray was shut down"
        try:
            ray.get(self._serving[rank], timeout=_DEATH_SECONDS)
        except RayError as error:
            return f"its actor died: {str(error).strip().splitlines()[-1]}"
        return "its actor stopped"

    def close(self) -> None:
        if ray.is_initialized():
            self._cleanup.close()

    def _reserve(self) -> Any:
        parallel, resource, amount = self._parallel, self._resource, self._amount
        room = [int((n.gpus if resource == "GPU" else n.cpus) // amount) for n in _nodes().values()]
        shards = parallel.tensor_parallel_size
        sizes = plan_bundles(room, shards, parallel.world_size // shards)
        group = ray.util.placement_group([{resource: n * amount} for n in sizes], strategy="PACK")
        self._cleanup.callback(ray.util.remove_placement_group, group)
        return group

    def _start(self, group: Any) -> None:
        parallel = self._parallel
        if not group.wait(parallel.placement_timeout_seconds):
            raise self._no_room()
        bundles = self._bundles(group)
        nodes, node_ids = _nodes(), ray.util.placement_group_table(group)["bundles_to_node_id"]
        order = order_ranks([node_ids[bundle] for bundle in bundles], parallel.tensor_parallel_size)
        bundles = [bundles[index] for index in order]
        device = "cuda" if self._resource == "GPU" else "cpu"
        self.placements = [
            Placement(f"{node.host} ({node.address})", node.address, device)
            for node in (nodes[node_ids[bundle]] for bundle in bundles)
        ]
        actors = [self._actor(group, bundle) for bundle in bundles]
        try:
            placed = zip(actors, self.placements, strict=True)
            asked = [actor.listen.remote(placement.address) for actor, placement in placed]
            ports = ray.get(asked, timeout=parallel.distributed_timeout_seconds)
        except GetTimeoutError:
            raise self._no_room() from None
        except RayError as error:
            raise LoadError(f"a rank did not start; every node needs Octavo: {error}") from None
        key = secrets.token_bytes(_KEY_BYTES)
        environment = {name: v for name, v in os.environ.items() if name.startswith(_FORWARDED)}
        timeout = parallel.distributed_timeout_seconds
        self._serving = [actor.serve.remote(key, environment, timeout) for actor in actors]
        self.sockets = [self._connect(rank, port, key) for rank, port in enumerate(ports)]

    def _bundles(self, group: Any) -> list[int]:
        """A bundle for each rank. In a caller's group, the first is likely to be the caller's."""
        ranks = self._parallel.world_size
        sizes = [int(spec.get(self._resource, 0) // self._amount) for spec in group.bundle_specs]
        if sum(sizes) < ranks:
            raise LoadError(
                f"the placement group that this runs in has room for {sum(sizes)} ranks of "
                f"{self._amount} {self._resource} each, not {ranks}; its bundles are "
                f"{group.bundle_specs}. Give it more."
            )
        return [bundle for bundle, size in enumerate(sizes) for _ in range(size)][-ranks:]

    def _actor(self, group: Any, bundle: int) -> Any:
        needs = {"num_cpus": 0, f"num_{self._resource.lower()}s": self._amount}
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        placed = ray.remote(RemoteWorker).options(scheduling_strategy=strategy, **needs)
        actor: Any = placed.remote()
        self._cleanup.callback(ray.kill, actor)
        return actor

    def _connect(self, rank: int, port: int, key: bytes) -> socket.socket:
        placement, timeout = self.placements[rank], self._parallel.distributed_timeout_seconds
        try:
            stream = self._cleanup.enter_context(
                socket.create_connection((placement.address, port), timeout)
            )
            stream.sendall(key)
        except OSError as error:
            raise LoadError(
                f"cannot reach rank {rank} on {placement.host}, port {port} ({error}); the nodes "
                f"must accept connections from each other on every port"
            ) from None
        return without_delay(stream)

    def _no_room(self) -> LoadError:
        free = f"{ray.available_resources().get(self._resource, 0):g} {self._resource}s are"
        each, ranks = f"{self._amount} {self._resource}", self._parallel.world_size
        return LoadError(describe_shortage(list(_nodes().values()), ranks, each, free))


def join_cluster() -> bool:
    """Join the running cluster, and return whether there is one. This never starts a cluster.

    Nearly any other call to Ray would start one, if it came first.
    """
    address = os.environ.get("RAY_ADDRESS")
    # To Ray, "local" means a new cluster, and it reads that from the environment too.
    if not ray.is_initialized() and address != "local":
        with suppress(ConnectionError):
            ray.init(address or "auto")
    return ray.is_initialized()


def cluster_has_gpus() -> bool:
    return join_cluster() and any(node.gpus for node in _nodes().values())


def _nodes() -> dict[str, Node]:
    return {
        node["NodeID"]: Node(
            node["NodeID"],
            node["NodeManagerHostname"],
            node["NodeManagerAddress"],
            node["Resources"].get("GPU", 0),
            node["Resources"].get("CPU", 0),
        )
        for node in ray.nodes()
        if node["Alive"]
    }
