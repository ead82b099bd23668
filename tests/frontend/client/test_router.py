from unittest.mock import Mock

from octavo.core.messages import (
    Abort,
    Answer,
    Control,
    Delta,
    EngineStats,
    Report,
    Request,
    ResetPrefixCache,
)
from octavo.frontend.client.router import Router


def make_router():
    clients, listener = [Mock(), Mock()], Mock()
    for client in clients:
        client.open.return_value.pages = 1
    router = Router(clients)
    router.open(listener)

    def route(name, token):
        router.send(request := Request(id=name, prompt=[token] * 100, max_tokens=1))
        return next(i for i, client in enumerate(clients) if client.send.call_args == ((request,),))

    return router, route, clients, listener


def test_a_prefix_keeps_its_replica_until_that_is_crowded():
    _, route, _, _ = make_router()
    assert [route(str(i), 7) for i in range(7)] == [0, 0, 0, 0, 0, 1, 1]


def test_others_go_to_the_idlest_and_both_ends_and_aborts_count():
    router, route, clients, listener = make_router()
    assert [route(name, i) for i, name in enumerate("abcd")] == [0, 1, 0, 1]
    router.send(Abort("b"))
    assert clients[1].send.call_args == ((Abort("b"),),)
    assert route("e", 8) == 1
    router.on_report(0, Report([], EngineStats(running=2)))
    router.on_report(1, Report([Delta("d", 0, finish_reason="stop")], EngineStats(running=1)))
    assert route("f", 9) == 1
    assert listener.on_report.call_args.args[0].replica == 1


def test_a_replica_that_is_restarting_gets_no_request_while_another_is_up():
    router, route, _, _ = make_router()
    assert route("a", 7) == 0
    router.on_report(0, Report([], EngineStats(recovering=1)))
    assert [route(name, 7) for name in "bc"] == [1, 1]
    router.on_report(1, Report([], EngineStats(recovering=1)))
    assert route("d", 8) == 0


def test_a_control_reaches_every_replica_and_is_answered_once():
    router, _, clients, listener = make_router()
    router.send(control := Control(1, ResetPrefixCache()))
    assert [client.send.call_args.args for client in clients] == [(control,)] * 2
    answers = Answer(1, False), Answer(2, True), Answer(3, error="no"), Answer(1, True)
    for replica, answer in zip([0, 0, 0, 1], answers, strict=True):
        router.on_report(replica, Report([], EngineStats(), answer=answer))
    for answer in Answer(2, True), Answer(3, True):
        router.on_report(1, Report([], EngineStats(), answer=answer))
    heard = [call.args[0].answer for call in listener.on_report.call_args_list]
    assert heard == [None] * 3 + [Answer(1, False), Answer(2, True), Answer(3, error="no")]
