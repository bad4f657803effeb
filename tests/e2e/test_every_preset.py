"""A whole run of every preset. It takes long, so only `make test-presets` runs it."""

import pytest

from offbeat.configs.presets import preset_ids
from tests.e2e.preset_runs import assert_trains, make_models, preset_runs

pytestmark = pytest.mark.presets


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model_dir, tasks_file, warm, request):
    folder, models = (
        tmp_path_factory.mktemp("runs"),
        make_models(tmp_path_factory.mktemp("models"), model_dir),
    )
    with preset_runs(folder, models, tasks_file, warm, request.session, test_trains) as run:
        yield run


@pytest.mark.parametrize("id", preset_ids())
def test_trains(runs, id):
    assert_trains(runs(id), id)
