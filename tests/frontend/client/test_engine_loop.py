from octavo.core.messages import Abort, Request
from octavo.core.options import EngineOptions
from octavo.frontend.client.engine_loop import Inbox, run_engine
from octavo.frontend.client.launch import start_engine


def test_an_abort_frees_its_pages_before_the_next_step(tiny_llama):
    engine = start_engine(EngineOptions.from_keywords(model=tiny_llama))
    inbox, reports = Inbox(), []
    script = iter([Abort("long"), None])

    def report(report):
        reports.append(([delta.request_id for delta in report.deltas], report.stats.pages_held))
        inbox.put(next(script))

    inbox.put(Request(id="long", prompt=[5] * 40, max_tokens=100))
    inbox.put(Request(id="short", prompt=[6] * 4, max_tokens=100))
    run_engine(engine, inbox, report)
    assert reports == [(["long", "short"], 4), (["short"], 1)]
