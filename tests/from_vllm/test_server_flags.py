"""A real server, started with flags of vLLM that change who gets in and what the template sees."""

import json
import ssl
import subprocess
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest
import transformers

from tests import tiny, tiny_media
from tests.server.running import Server

pytestmark = pytest.mark.extended

TEMPLATE = "{{ messages[0].content }} {{ 'think' if enable_thinking else 'answer' }} {{ tone }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and a certificate that is the server's, the client's and their authority."""
    folder, tokenizer = tmp_path_factory.mktemp("tls"), tiny_media.byte_tokenizer()
    tokenizer.save_pretrained(folder)
    tiny.save_model(folder, transformers.LlamaConfig(**tiny.LLAMA | {"vocab_size": len(tokenizer)}))
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = (
        f"--ssl_certfile {folder}/cert.pem --ssl_keyfile {folder}/key.pem --ssl-cert-reqs 2 "
        f"--ssl-ca-certs {folder}/cert.pem --ssl-ciphers ECDHE-ECDSA-AES128-GCM-SHA256 "
        f"--default-chat-template-kwargs.enable_thinking false --swap-space 4 -O2 "
        f"--default-chat-template-kwargs.tone dry --uvicorn-log-level error --disable-fastapi-docs"
    )
    with Server(folder / "log", folder, "--chat-template", TEMPLATE, *flags.split()) as running:
        yield running


@pytest.fixture
def call(server, folder):
    def call(path, body=None, certificate=True, ciphers="DEFAULT"):
        context = ssl.create_default_context(cafile=folder / "cert.pem")
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(ciphers)
        if certificate:
            context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        request = Request(server.url + path, body and json.dumps(body).encode())
        opener = build_opener(ProxyHandler({}), HTTPSHandler(context=context))
        with opener.open(request, timeout=60) as response:
            return json.load(response)

    return call


def test_a_client_needs_a_certificate_and_a_listed_cipher(call):
    assert call("/v1/models")["data"]
    for wrong in {"certificate": False}, {"ciphers": "ECDHE-ECDSA-AES256-GCM-SHA384"}:
        with pytest.raises(OSError) as refusal:
            call("/v1/models", **wrong)
        assert not isinstance(refusal.value, HTTPError)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "Hi answer dry"),
        ({"chat_template_kwargs": {"tone": "warm"}}, "Hi answer warm"),
        ({"reasoning_effort": "high"}, "Hi think dry"),
    ],
)
def test_a_request_outranks_the_default_variables(call, fields, prompt):
    tokens = call("/tokenize", {"messages": [{"role": "user", "content": "Hi"}], **fields})
    assert tiny_media.byte_tokenizer().decode(tokens["tokens"]) == prompt


def test_the_schema_and_the_access_log_are_off(call, server):
    with pytest.raises(HTTPError, match="404") as refusal:
        call("/openapi.json")
    refusal.value.close()
    log = server.log.read_text()
    assert "/openapi.json" not in log and log.count("--swap-space, --optimization-level") == 1
