"""What a run says of itself as it starts."""

import io
import json

from offbeat.configs.compose import compose
from offbeat.launch.launchers.local import LocalCluster
from offbeat.launch.monitor.display import Display
from offbeat.launch.preflight import preflight, resolve_config
from tests.support.published import CONFIGS
from tests.support.running import tiny_job
from tests.support.tiny import make_model


def launch_text(model, tasks, overrides):
    config, _ = resolve_config(compose([*tiny_job(model, tasks), *overrides.split()]))
    stream = io.StringIO()
    with Display(stream).running(preflight(config, LocalCluster(config, "token")), step=0):
        return stream.getvalue()


def test_the_launch_names_the_layout_and_what_is_left_of_the_files(tmp_path, tasks_file):
    path = make_model(tmp_path, "deepseek_v3", num_hidden_layers=6) / "config.json"
    changes = {
        "num_hidden_layers": 5,
        "num_nextn_predict_layers": 1,
        "quantization_config": CONFIGS["deepseek-ai/DeepSeek-V3"]["quantization_config"],
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    text = launch_text(tmp_path, tasks_file, "parallel={pp:2,vpp:2,cp:2,ep:4} train.recompute=true")
    assert "(deepseek_v3, float32, dequantised from FP8)" in text
    assert "skipped model.layers.5.* (38): not trained" in text
    assert "Megatron TP1 PP2 VPP2 CP2 EP4 DP2 on cpu, layers 1+2+1+1, recompute\n" in text
    assert "lora" not in text


def test_the_launch_names_the_adapters_and_their_learning_rate(model_dir, tasks_file):
    text = launch_text(model_dir, tasks_file, "lora.rank=2 lora.targets=o_proj,q_proj")
    assert "rank 2 on q_proj, o_proj: 2.99% of the weights, at train.lr=0.003" in text
    assert "Megatron TP1 PP1 DP1 on cpu\n" in text and "skipped" not in text
