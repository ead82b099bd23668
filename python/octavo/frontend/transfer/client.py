"""A trainer's side of the server's training routes."""

import json
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

import torch
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from octavo.frontend.transfer.group import WeightGroup, address_toward


class TrainerClient:
    """Sends weights to a server that has `--enable-training-routes`, and calls its other routes.

    They travel from `device`: through Gloo from a CPU, and through NCCL from a GPU that the server
    does not use. No wait lasts over `timeout` seconds.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        device: str | torch.device = "cpu",
        timeout: float = 600,
    ) -> None:
        self._url, self._device, self._timeout = url.rstrip("/"), torch.device(device), timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._group: WeightGroup | None = None

    def post(self, route: str, body: Mapping[str, Any] | None = None, **query: Any) -> Any:
        """Call a route, as in `post("/pause", mode="keep")`. A refusal raises `RuntimeError`."""
        url = f"{self._url}{route}?{urlencode(query, doseq=True)}"
        request = Request(url, json.dumps(body or {}).encode(), self._headers)
        try:
            with urlopen(request, timeout=self._timeout) as response:
                return json.load(response)
        except HTTPError as error:
            raise RuntimeError(f"{route} answered {error.code}: {error.read().decode()}") from None

    def load_weights(self, weights: Any) -> None:
        """Replace weights, as `LLM.load_weights` does. No request sees only some of them."""
        group, self._group = self._group or self._connect(), None  # A failure may break it.
        self.post("/start_weight_update")
        for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
            self._send(group, name, tensor.detach().to(self._device).contiguous())
        self.post("/finish_weight_update")
        self._group = group

    def _connect(self) -> WeightGroup:
        address = address_toward(urlsplit(self._url).hostname or "")
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        port = listener.getsockname()[1]
        store = TCPStore(
            address,
            port,
            is_master=True,
            timeout=timedelta(seconds=self._timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        info = {
            "master_address": address,
            "master_port": port,
            "rank_offset": 1,
            "world_size": 2,
            "backend": "nccl" if self._device.type == "cuda" else "gloo",
        }
        return self._post_during(
            lambda: WeightGroup(store, 0, 2, self._device, self._timeout),
            "/init_weight_transfer_engine",
            {"init_info": info},
        )

    def _send(self, group: WeightGroup, name: str, tensor: Tensor) -> None:
        dtype = str(tensor.dtype).removeprefix("torch.")
        info = {"names": [name], "dtype_names": [dtype], "shapes": [tensor.shape]}
        self._post_during(lambda: group.broadcast(tensor), "/update_weights", {"update_info": info})

    def _post_during(self, collective: Callable[[], Any], route: str, body: Any) -> Any:
        """Do our part of a collective while the server does its own. A refusal ends the wait."""
        if self._device.type == "cuda":  # The thread has another stream.
            torch.cuda.synchronize(self._device)
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(collective())
            except Exception as error:
                result.set_exception(error)

        # A pool's thread would keep the process from exiting while it waits for a lost server.
        threading.Thread(target=run, name="octavo-weights", daemon=True).start()
        self.post(route, body)
        return result.result()
