from tests.training.models import pairs, talkers  # noqa: F401
