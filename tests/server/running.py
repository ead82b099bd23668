"""A real `octavo serve`, on a free port of the loopback interface."""

import http.client
import json
import re
import subprocess
import sys
from urllib.parse import urlsplit

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.waiting import wait_until

KEY = "sesame"


class Server:
    def __init__(self, log, *flags):
        self.log = log
        command = [sys.executable, "-m", "octavo", "serve", *map(str, flags), "--port", "0"]
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    def __enter__(self):
        def address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"serving .* at (\S+)\n", self.log.read_text())

        try:
            self.url = wait_until(address, 300)[1]
        except BaseException:
            self.__exit__()
            raise
        self.engine, *_ = psutil.Process(self.process.pid).children()
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def send(self, path, body=None, headers=None, method=None):
        """Start a request, and return its connection."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            json.dumps(body) if isinstance(body, dict) else body,
            {"Authorization": f"Bearer {KEY}"} if headers is None else headers,
        )
        return connection

    def fetch(self, *request, **named):
        """The whole response, with its bytes as `data`."""
        connection = self.send(*request, **named)
        response = connection.getresponse()
        response.data = response.read()
        connection.close()
        return response

    def json(self, path, body=None):
        response = self.fetch(path, body)
        assert response.status == 200, response.data
        return json.loads(response.data)

    def metrics_page(self):
        return self.fetch("/metrics").data.decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.metrics_page())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"there is no {name}"
        return sum(values)

    def wait_until_idle(self):
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        wait_until(lambda: not any(map(self.metric, names)))
