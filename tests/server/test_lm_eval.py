"""The real harness, on a local task: in this process, and through the server."""

import json
from functools import partial

import pytest
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from octavo import cli
from octavo.evaluation import OctavoLM
from tests.server.running import KEY

pytestmark = pytest.mark.extended

KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "num_fewshot": 2},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["ing"], "max_gen_toks": 8, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"question": f"Is {i} née {i * i}?", "options": ["yes", "東京 no"]} for i in range(4)]
    (folder / "rows.jsonl").write_text("\n".join(json.dumps(row | {"gold": 0}) for row in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "rows.jsonl"), "cache_dir": str(folder)},
        "test_split": "train",
        "doc_to_text": "question",
        "doc_to_target": "gold",
    }
    for name, kind in KINDS.items():
        (folder / f"{name}.yaml").write_text(json.dumps(common | kind | {"task": name}))
    return folder


def answers(lm, tasks):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    run = simple_evaluate(lm, tasks=list(KINDS), task_manager=manager, bootstrap_iters=0)
    found = {name: [r for s in run["samples"][name] for r in s["filtered_resps"]] for name in KINDS}
    return [score for score, _ in found["choose"]] + found["read"], found["write"]


@pytest.fixture(scope="module")
def expected(talker, tasks):
    return answers(HFLM(str(talker), dtype="float32", device="cpu"), tasks)


@pytest.mark.parametrize("over_http", [False, True])
def test_it_agrees_with_transformers(talker, server, tasks, expected, over_http, monkeypatch):
    if over_http:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        lm = LocalCompletionsAPI(
            model="tiny",
            base_url=f"{server.url}/v1/completions",
            tokenizer=str(talker),
            tokenizer_backend="huggingface",
            batch_size=4,
        )
    else:
        lm = OctavoLM(str(talker), dtype="float32")
    scores, texts = answers(lm, tasks)
    assert len(scores) == 12 and scores == pytest.approx(expected[0], abs=0.01)
    assert texts == expected[1]


def test_the_command(talker, tasks, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    # Indexing the harness's own tasks takes longer than all of these tests.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    flags = f"--model_args pretrained={talker} --tasks {tasks}/choose.yaml"
    cli.main(f"lm-eval --model octavo {flags}".split())
    assert "|choose|" in capsys.readouterr().out
