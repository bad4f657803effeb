import pytest


@pytest.fixture(scope="package")
def running_server(tmp_path_factory, model_dir, warm):
    from tests.commands.serving.server import Server

    limits = "serve.max_models=4", "serve.max_snapshots=2", "serve.max_rank=32"
    limits += ("engine.args=[--max-total-tokens=500]",)  # less than the context
    with Server(tmp_path_factory.mktemp("server"), model_dir, *limits, launcher=warm) as server:
        yield server


@pytest.fixture
def server(running_server):
    yield running_server
    running_server.close_sessions()
