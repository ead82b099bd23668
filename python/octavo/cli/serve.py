"""`octavo serve`: the HTTP server."""

import os
from dataclasses import dataclass, field

from octavo.cli.flags import MODEL_IN_A_LIST
from octavo.cli.model_argument import MODEL_HELP, ModelTag, with_model
from octavo.core.options import DEFAULT_MODEL, EngineOptions, option
from octavo.core.validation import InvalidValue
from octavo.server.options import ApiOptions, HttpOptions


@dataclass(frozen=True, kw_only=True)
class Serve:
    """Serve OpenAI's API over HTTP."""

    model_tag: ModelTag = option(None, MODEL_HELP)
    config: str | None = option(None, "A YAML file of flags. The command line overrides it.")
    dry_run: bool = option(
        False, "Check the flags and the model, print what they come to, and load no weights."
    )
    hf_token: str | None = option(None, "The Hub's access token. Default: $HF_TOKEN.")
    http: HttpOptions = field(default_factory=HttpOptions)
    api: ApiOptions = field(default_factory=ApiOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)

    def run(self) -> None:
        engine = with_model(self.engine, self.model_tag)
        if self.model_tag is None and engine.model.model == DEFAULT_MODEL and self._has_a_list():
            raise InvalidValue(MODEL_IN_A_LIST)
        if self.hf_token:
            os.environ["HF_TOKEN"] = self.hf_token  # So that it reaches the engine and its ranks.
        if self.dry_run:
            from octavo.cli.dry_run import dry_run

            dry_run(engine, self.api, self.http)
        else:
            from octavo.server.launch import serve

            serve(engine, self.api, self.http)

    def _has_a_list(self) -> bool:
        """Whether a flag has several values, the last of which may be meant as the model."""
        lists = self.http.api_key or (), self.http.allowed_origins, self.api.served_model_name
        return any(len(values) > 1 for values in (*lists, self.engine.media.allowed_media_domains))
