"""The flags of vLLM's recipes for the largest families, on configs of the published sizes."""

import shlex

import pytest
import yaml

from tests import tiny_media
from tests.from_vllm.test_lines_and_scripts import dry_run
from tests.models.test_published_sizes import described  # noqa: F401

MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""
YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}'


def parsers(tools, reasoning):
    return f"--enable-auto-tool-choice --tool-call-parser {tools} --reasoning-parser {reasoning}"


RECIPES = {
    "deepseek_v3": f"-tp 8 -ep --trust-remote-code --kv-cache-dtype fp8 {MTP} "
    f"--attention-backend FLASHINFER_MLA {parsers('deepseek_v31', 'deepseek_v3')}",
    "deepseek_v4": f"-dp 4 -ep --kv-cache-dtype fp8 --block-size 256 --tokenizer-mode deepseek_v4 "
    f"--attention_config.use_fp4_indexer_cache=True --moe-backend deep_gemm_mega_moe {MTP} "
    f"{parsers('deepseek_v4', 'deepseek_v4')}",
    "kimi_k25": f"-tp 8 --mm-encoder-tp-mode data --language-model-only --kv-cache-dtype fp8 "
    f"--block-size 64 {parsers('kimi_k2', 'kimi_k2')}",
    "glm4_moe": f"-tp 8 --kv-cache-dtype fp8 {MTP} {parsers('glm45', 'glm45')}",
    "glm_moe_dsa": f"-tp 8 --kv-cache-dtype fp8_ds_mla --chat-template-content-format=string "
    f"{parsers('glm47', 'glm45')}",
    "glm5_next": f"-tp 4 --tokenizer-mode glm5_next --kv-cache-dtype fp8 --language-model-only "
    f"--attention-backend ROCM_AITER_MLA_SPARSE {parsers('glm47', 'glm47')}",
    "minimax_m2": f"-tp 8 -ep --kv-cache-dtype fp8 {parsers('minimax_m2', 'minimax_m2')}",
    "qwen4_moe": f"-tp 8 -ep --no-enable-flashinfer-autotune --kv-cache-dtype fp8 -cc.mode none "
    f"--language-model-only --hf-overrides '{{\"rope_parameters\": {YARN}}}' "
    f"--max-model-len 128K {parsers('qwen3_xml', 'qwen3')}",
}


@pytest.mark.extended
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe(name, described, capsys):  # noqa: F811
    folder, *_ = described(name)
    tokenizer = tiny_media.byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    settings = yaml.safe_load(dry_run(capsys, str(folder), *shlex.split(RECIPES[name])))
    assert settings["kv-cache-dtype"] == "fp8"
