import pytest

from tests.serving import Running


@pytest.fixture
def serve():
    """Starts servers on threads of this process, so that a test can hold their models up."""
    started = []

    def start(model, **options):
        started.append(Running(model, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()
