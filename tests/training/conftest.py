from tests.training.models import pairs  # noqa: F401
