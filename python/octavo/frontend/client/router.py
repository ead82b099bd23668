"""Data parallelism: a request goes to the replica that has its prefix, unless that is crowded."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from octavo.core.messages import Answer, Control, EngineInput, Report, Request
from octavo.core.step import Limits
from octavo.engine.affinity import Affinity
from octavo.frontend.client.base import EngineClient, Listener


class Router:
    """An `EngineClient` over several replicas, which marks each report with its own."""

    def __init__(self, clients: Sequence[EngineClient]) -> None:
        self._clients = clients
        self._lock = threading.Lock()
        self._open: dict[str, tuple[int, set[int]]] = {}  # A request's replica and open samples.
        self._answers: dict[int, list[Answer]] = {}  # By control, until every replica's is in.
        self._loads = [0] * len(clients)
        self._recovering = [False] * len(clients)
        self._affinity = Affinity()

    def open(self, listener: Listener) -> Limits:
        self._listener = listener
        try:
            each = [c.open(_Replica(self, i, listener)) for i, c in enumerate(self._clients)]
        except BaseException:
            self.close()
            raise
        return min(each, key=lambda limits: limits.pages)

    def send(self, message: EngineInput) -> None:
        with self._lock:
            if isinstance(message, Control):
                for client in self._clients:  # Under the lock, so that all see one order.
                    client.send(message)
                return
            if isinstance(message, Request):
                replica = self._choose(message)
                self._open[message.id] = replica, set(range(len(message.seeds)))
                self._loads[replica] += len(message.seeds)
            elif message.request_id in self._open:
                replica = self._open[message.request_id][0]
                self._end(message.request_id, message.index)
            else:
                return
        self._clients[replica].send(message)

    def close(self) -> None:
        with ExitStack() as stack:
            for client in self._clients:
                stack.callback(client.close)

    def on_report(self, replica: int, report: Report) -> None:
        with self._lock:
            for delta in report.deltas:
                if delta.finish_reason and delta.request_id in self._open:
                    self._end(delta.request_id, delta.index)
            self._recovering[replica] = bool(report.stats.recovering)
            answer = report.answer and self._gather(report.answer)
        self._listener.on_report(replace(report, answer=answer, replica=replica))

    def on_failure(self, replica: int, reason: str) -> None:
        self._listener.on_failure(f"replica {replica}: {reason}")

    def _gather(self, answer: Answer) -> Answer | None:
        """The answer of all replicas together, once this is the last of theirs."""
        answers = self._answers.setdefault(answer.control_id, [])
        answers.append(answer)
        if len(answers) < len(self._clients):
            return None
        del self._answers[answer.control_id]
        failed = next((each for each in answers if each.error), None)
        return failed or Answer(answer.control_id, all(each.result for each in answers))

    def _choose(self, request: Request) -> int:
        loads = {i: load for i, load in enumerate(self._loads) if not self._recovering[i]}
        return self._affinity.choose(request, loads or dict(enumerate(self._loads)))

    def _end(self, request_id: str, index: int | None) -> None:
        replica, samples = self._open[request_id]
        ended = set(samples) if index is None else samples & {index}
        samples -= ended
        self._loads[replica] -= len(ended)
        if not samples:
            del self._open[request_id]


class _Replica:
    """A `Listener` that tells the router which replica is speaking."""

    def __init__(self, router: Router, index: int, listener: Listener) -> None:
        self.restart_barriers = listener.restart_barriers
        self._router = router
        self._index = index

    def on_report(self, report: Report) -> None:
        self._router.on_report(self._index, report)

    def on_failure(self, reason: str) -> None:
        self._router.on_failure(self._index, reason)
