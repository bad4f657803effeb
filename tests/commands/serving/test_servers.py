"""Servers of other layouts and engines, and their ends."""

import signal
import socket
import subprocess

import pytest
import tinker

from tests.commands.serving.reference import (
    ADAM,
    check_sampling,
    check_training,
    make_data,
    relative_error,
    weights_in,
)
from tests.commands.serving.server import Server
from tests.support.running import Run, wait_until, warm_torchrun
from tests.support.tiny import load_reference, make_model


@pytest.mark.slow
def test_tp2_pp2_matches_peft_and_a_client_resumes_after_a_kill(model_dir, tmp_path, warm):
    def go_on(server, trainer, name):
        trainer.forward_backward(make_data("ppo", 7), "ppo")
        trainer.optim_step(ADAM)
        return weights_in(server.export(trainer, tmp_path / name))

    layout = "parallel.tp=2", "parallel.pp=2"
    with Server(tmp_path, model_dir, *layout, launcher=warm, key="tml-mine") as first:
        trainer, reference = check_training(first, model_dir, tmp_path)
        state = trainer.save_state("state").result().path
        sampler_path = trainer.save_weights_for_sampler("sampler").result().path
        unbroken = go_on(first, trainer, "unbroken")
        first.end(signal.SIGKILL)

    # As two replicas under torchrun, so the files hold nothing of a layout.
    launcher = warm_torchrun(2)
    settings = "serve.session_timeout_s=15", f"serve.port={first.url.rpartition(':')[2]}"
    with Server(tmp_path, model_dir, *settings, launcher=launcher, key="tml-mine") as second:
        assert "tml-mine" not in second.output
        with pytest.raises(tinker.NotFoundError, match="the server was restarted"):
            trainer.optim_step(ADAM).result()
        first.close_sessions()
        silent = {"tags": [], "user_metadata": None, "sdk_version": "0"}
        silent = second.http("create_session", silent)[1]["session_id"]
        assert len(second.rest.list_checkpoints(trainer.model_id).result().checkpoints) == 5
        service = second.service()
        check_sampling(service.create_sampling_client(sampler_path).result(), reference.model)
        resumed = service.create_training_client_from_state_with_optimizer(state).result()
        afresh = service.create_training_client_from_state(state).result()
        saved = weights_in(tmp_path / "end")
        assert relative_error(go_on(second, resumed, "resumed"), unbroken, saved) < 1e-3
        assert relative_error(go_on(second, afresh, "afresh"), unbroken, saved) > 0.1

        engine = Run.role(second, "engine-0")
        engine.kill()
        check_sampling(service.create_sampling_client(sampler_path).result(), reference.model)
        wait_until(lambda: silent not in second.http("sessions")[1]["sessions"], 60, "its end")
        assert second.http("session_heartbeat", {"session_id": silent})[0] == 410
        second.close_sessions()
        second.end(signal.SIGTERM)
        assert "Traceback" not in (second.dir / "logs/controller.log").read_text()

    other = [f"model.path={make_model(tmp_path / 'other', 'qwen2')}", f"run.dir={first.dir}"]
    assert "checkpoints of another model" in refusal(warm, *other, "serve.port=0")


@pytest.mark.slow
def test_a_model_with_experts_at_cp2_and_the_loss_of_a_learner(tmp_path, warm):
    base = make_model(tmp_path / "base", "qwen3_moe")
    with Server(tmp_path, base, "parallel.cp=2", "parallel.ep=2", launcher=warm) as server:
        with pytest.raises(tinker.RequestFailedError, match="train_mlp=False"):
            server.trainer()
        check_training(server, base, tmp_path, train_mlp=False)
        server.close_sessions()
        Run.role(server, "learner-1").kill()
        assert server.process.wait(60) == 1 and "error: learner-1" in server.output


@pytest.mark.sglang
def test_sglang_samples_with_each_clients_adapter(sglang_python, tmp_path, warm):
    base = make_model(tmp_path / "base", intermediate_size=64, vocab_size=128)
    on_sglang = ("engine=sglang", f"engine.python={sglang_python}")
    with Server(tmp_path, base, *on_sglang, launcher=warm) as server:
        for rank, parts in enumerate([{}, {"train_attn": False, "train_unembed": False}], 4):
            trainer, reference = check_training(
                server, base, tmp_path / str(rank), rank=rank, **parts
            )
            check_sampling(trainer.save_weights_and_get_sampling_client().result(), reference.model)
        sampler = server.service().create_sampling_client(base_model=server.name).result()
        check_sampling(sampler, load_reference(base))
        seeded = tinker.SamplingParams(max_tokens=1, seed=1)
        with pytest.raises(tinker.RequestFailedError, match="deterministic"):
            sampler.sample(tinker.ModelInput.from_ints([1]), 1, seeded).result()
        server.close_sessions()
        assert server.end(signal.SIGTERM) == 0


def refusal(warm, *settings):
    done = subprocess.run([*warm, "serve", *settings], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    return done.stderr


def test_a_port_in_use_is_named_before_anything_starts(model_dir, tmp_path, warm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"serve.port={taken.getsockname()[1]}"
        assert port in refusal(warm, f"model.path={model_dir}", f"run.dir={tmp_path}/new", port)
    assert not (tmp_path / "new").exists()
