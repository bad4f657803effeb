import msgspec
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from offbeat.trainer.flops import peak_flops, training_flops
from offbeat.trainer.model.architecture import read_architecture
from offbeat.trainer.packing import FILLER, Packer
from tests.support.tiny import make_model
from tests.trainer.test_packing import sequence


def flops(model, sequences, share=True, **options):
    packs = Packer(sequences, share).packs(1000)
    return sum(training_flops(model, pack, **options) for pack in packs)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "deepseek_v3"])
def test_the_count_is_torchs_on_transformers(tmp_path, family, frozen):
    folder, tokens, scored = make_model(tmp_path, family), 20, 5
    model = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(not frozen)
    inputs = torch.randn(1, tokens, model.config.hidden_size, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        hidden = model.model(inputs_embeds=inputs).last_hidden_state
        model.lm_head(hidden[0, -scored:]).sum().backward()
    counts = counter.get_flop_counts()["Global"]
    # Eager attention computes the whole square, of which a causal model needs a triangle.
    wanted = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] * (tokens + 1) / (2 * tokens)
    episode = sequence(range(tokens + 1), first_loss=tokens + 1 - scored)
    counted = flops(read_architecture(folder), [episode], frozen=frozen)
    assert counted == pytest.approx(wanted, rel=2e-4)  # it also counts the rotary angles


def test_shared_tokens_count_once_and_a_window_bounds_attention(model_dir):
    model = read_architecture(model_dir)
    first, second = (sequence([1, 2, 3, answer, 9], first_loss=3) for answer in (4, 5))
    prompt = flops(model, [sequence([1, 2, 3, 4], first_loss=3)])
    assert flops(model, [first, second], share=False) == 2 * flops(model, [first])
    assert flops(model, [first, second]) == 2 * flops(model, [first]) - prompt
    # In one layer, four tokens see 1 + 2 + 2 + 2 keys in place of 1 + 2 + 3 + 4.
    windowed = msgspec.structs.replace(model, windows=(2, None, None, None))
    assert flops(model, [first]) - flops(windowed, [first]) == 3 * 12 * model.hidden_size
    assert training_flops(model, FILLER) == 0


def test_a_peak_is_looked_up_by_name_or_measured(monkeypatch):
    threads = torch.get_num_threads()
    assert peak_flops(torch.device("cpu"), torch.float32) > 0
    assert torch.get_num_threads() == threads
    for name, tflops in (("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device, name=name: name)
        assert peak_flops(torch.device("cuda"), torch.bfloat16) == tflops * 1e12
