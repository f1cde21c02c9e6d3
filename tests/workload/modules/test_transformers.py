"""A config can be transformers' own module. Its parameters and FLOPs are compared with a real run of that."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import gemmscope
from engine.workload.models import plain_graph
from engine.workload.modules import transformers_model
from engine.workload.modules.no_downloads import no_downloads
from tests.workload.configs.tiny import SIZES, TINY, TOKENS, VISION, config
from tests.workload.messages import names
from tests.workload.programs.tiny import counted_flops, language_model, ops_of

MAMBA = config("mamba", TOKENS, "MambaForCausalLM", hidden_size=16, state_size=4, num_hidden_layers=1)
OLMO = config("olmo2", SIZES, "Olmo2ForCausalLM")
OTHERS = {
    "experts": config("olmoe", SIZES, "OlmoeForCausalLM", num_experts=4, num_experts_per_tok=2),
    "linear attention": config(
        "qwen3_5_text", SIZES, "Qwen3_5ForCausalLM", layer_types=["linear_attention", "full_attention"], head_dim=32,
        num_key_value_heads=2, linear_num_value_heads=2, linear_num_key_heads=2,
    ),
    "state space": MAMBA,
    "two towers": config("clip", {}, "CLIPModel", text_config=SIZES, vision_config=VISION),
    "windows": config("swin", {}, "SwinForImageClassification", embed_dim=8, depths=[2], num_heads=[2]),
    "speech": config(
        "hubert", SIZES, "HubertForCTC", conv_dim=[8], conv_stride=[400], conv_kernel=[400], num_conv_pos_embeddings=4
    ),
}  # fmt: skip


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(values, **settings):
        Path("c.json").write_text(json.dumps(values))
        return gemmscope.load("c.json", **settings)

    return read


@pytest.fixture
def record(load):
    return lambda values, **settings: load(values, implementation="transformers", **settings)


def their_count(values):
    theirs = transformers.AutoConfig.for_model(**values)
    with torch.device("meta"), no_downloads():
        build = getattr(transformers, theirs.architectures[0])._from_config if theirs.architectures else None
        return (build or transformers.AutoModel.from_config)(theirs).num_parameters()


def inputs(program):
    held = {each.storage: each.name.removeprefix("input.") for each in program.held if each.role == "input"}
    return {held[each.storage]: each.shape for each in reversed(program.tensors) if each.storage in held}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.filterwarnings("ignore:.*seq_len is ignored")
def test_a_family_without_a_row_is_recorded_with_a_note(load, name):
    program = load(OTHERS[name], **{} if name == "speech" else {"seq_len": 8})
    assert program.parameters == their_count(OTHERS[name]) and "transformers' module" in program.notes[0]
    assert ("_grouped_mm" in ops_of(program)) == (name == "experts")


@pytest.mark.parametrize("name", TINY)
def test_a_described_model_has_transformers_count_or_none(load, name):
    count = plain_graph(load(TINY[name])).deployment.parameters
    assert count == (None if name == "t5-gated" else their_count(TINY[name]))


def test_the_count_follows_the_sizes_and_not_the_pass(load):
    def count(workload):
        return plain_graph(workload).deployment.parameters

    assert count(load(TINY["gpt2"], hidden=64, layers=3)) == their_count(TINY["gpt2"] | {"n_embd": 64, "n_layer": 3})
    for name in ("mixtral", "whisper"):
        assert count(load(TINY[name], mode="decode", tensor_parallel=2)) == their_count(TINY[name])
    assert count(load(TINY["bert"] | {"architectures": ["BertForPreTraining"]})) is None
    Path("stored.json").write_text(load(TINY["gpt2"]).model_dump_json(exclude_none=True))
    assert count(gemmscope.load("stored.json", batch=4)) == their_count(TINY["gpt2"])
    assert count(gemmscope.load("stored.json", hidden=64)) is None


def test_the_usual_pass_is_in_bf16_without_a_cache_and_gives_the_last_logits(record):
    model, kwargs = language_model("llama")
    direct = gemmscope.from_module(model.bfloat16(), kwargs=kwargs | {"logits_to_keep": 1})
    program = record(TINY["llama"], batch=2, seq_len=9)
    assert program.dtype == "bf16" and plain_graph(program).flops == plain_graph(direct).flops
    assert [program.tensors[place].shape for place in program.outputs] == [(2, 1, 37)]
    assert len(plain_graph(program).outputs) == 1
    assert len(plain_graph(record(TINY["llama"], seq_len=9, mode="prefill")).outputs) == 1 + 2 * 2


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("name", ["llama", "gpt2", "bart"])
def test_a_decoding_step_has_the_flops_of_a_real_one_on_a_filled_cache(record, name):
    model, kwargs = language_model(name)
    tokens = "decoder_input_ids" if name == "bart" else "input_ids"
    before = model(**kwargs | {"use_cache": True})
    step = {tokens: kwargs[tokens][:, :1], "past_key_values": before.past_key_values}
    step |= {"encoder_outputs": (before.encoder_last_hidden_state,)} if name == "bart" else {}
    lengths = {"seq_len": 5, "encoder.seq_len": 9} if name == "bart" else {"seq_len": 9}
    program = record(TINY[name], mode="decode", batch=2, **lengths)
    assert plain_graph(program).flops == counted_flops(model, **step) and program.batch == 2
    cached = {each.storage for each in program.held if each.name.endswith("layers.0.keys")}
    assert cached & {storage for call in program.calls for storage in call.frees}


def test_the_fields_of_a_config_apply(record):
    changed = {"num_hidden_layers": 3, "num_labels": 7, "architectures": ["Gemma2ForSequenceClassification"]}
    gemma = TINY["gemma2"] | {"final_logit_softcapping": 30}
    program = record(gemma, layers=3, task_head="classifier", classes=7, seq_len=6, dtype="fp32")
    assert program.parameters == their_count(TINY["gemma2"] | changed) and program.recorded_dtype == "fp32"
    assert record(TINY["bert-masked"], task_head="none", seq_len=4).parameters == their_count(TINY["bert"])
    assert inputs(record(TINY["vit"], image=8, batch=2)) == {"pixel_values": (2, 3, 8, 8)}
    assert inputs(record(TINY["whisper"], seq_len=3)) == {"input_features": (1, 5, 14), "decoder_input_ids": (1, 3)}
    program = record(TINY["gemma3"], seq_len=6)
    assert inputs(program) == {"input_ids": (1, 6)} and "Only the text model" in program.notes[0]


def test_a_module_that_loops_over_its_positions_is_short_by_default(load, monkeypatch):
    monkeypatch.setattr(transformers_model, "_CALLS_OF_A_LOOP", 100)
    program = load(MAMBA)
    assert inputs(program) == {"input_ids": (1, 64)} and "seq_len is 64" in program.notes[-1]


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (TINY["llama"], {"tensor_parallel": 2}, "tensor_parallel cannot divide ... implementation=native"),
        (TINY["bert"], {"mode": "decode"}, "mode (decode) needs a decoder"),
        (TINY["gpt2"], {"seq_len": 1024, "mode": "decode"}, "seq_len is too long: ... at most 1023"),
        (TINY["llama"], {"image": 32}, "image has no effect"),
        (TINY["llama"], {"batch": 10**9}, "tokens, the limit"),
        (TINY["resnet"], {"layers": 1}, "layers cannot be set for ResNetForImageClassification"),
        (TINY["vit"], {"task_head": "lm"}, "no vit model with task_head lm"),
        (TINY["llama"] | {"hidden_size": "wide"}, {}, "transformers rejects the config: ... hidden_size"),
        (OLMO | {"intermediate_size": -1}, {}, "cannot build the model"),
        (OLMO | {"num_hidden_layers": 10**6}, {}, "limit of 1,000 layers"),
        ({"model_type": "new", "auto_map": {"AutoModel": "new.New"}}, {}, "model_type ... own code is never run"),
    ],
)
def test_what_cannot_be_done_is_refused(record, values, settings, message):
    with pytest.raises(gemmscope.InputError) as error:
        record(values, **settings)
    assert str(error.value).startswith("c.json") and names(error.value, message) and "\n" not in str(error.value)


def test_a_config_can_have_no_code_run(load):
    Path("own.py").write_text("open('ran', 'w').close()")
    keys = ("attn_implementation", "_attn_implementation", "_attn_implementation_internal", "experts_implementation")
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "trust_remote_code": True}
    program = load(OLMO | named | dict.fromkeys(keys, "someone/kernel"), seq_len=4)
    assert program.calls == load(OLMO, seq_len=4).calls and not Path("ran").exists()
    assert "own code is never run" in program.notes[1]


def test_the_hub_is_offline_while_a_model_is_built(load, monkeypatch):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    seen, build = [], transformers_model._built
    monkeypatch.setattr(
        transformers_model, "_built", lambda *a: seen.append(huggingface_hub.is_offline_mode()) or build(*a)
    )
    load(OLMO, seq_len=4)
    assert seen == [True] and not huggingface_hub.is_offline_mode()


def test_no_kernel_is_loaded_from_the_hub():
    if not transformers.utils.is_kernels_available():
        pytest.skip("needs the package kernels, without which transformers loads none")
    import kernels

    with no_downloads(), pytest.raises(FileNotFoundError, match="loads no kernels"):
        kernels.get_kernel("someone/kernel")


def test_a_family_that_cannot_be_imported_is_the_machines_failure(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.models.helium.modeling_helium", None)
    with pytest.raises(gemmscope.MachineError, match="modeling_helium"):
        load(config("helium", SIZES, "HeliumForCausalLM"))


def test_experts_that_need_bf16_name_the_setting(load):
    with pytest.raises(gemmscope.InputError, match="--set dtype=bf16"):
        load(OTHERS["experts"], implementation="transformers", dtype="fp16")
    assert load(OTHERS["experts"], implementation="transformers", dtype="bf16").kind == "program"


def test_a_refusal_has_the_way_to_transformers(load, monkeypatch):
    with pytest.raises(gemmscope.InputError, match="set implementation to transformers"):
        load(OLMO, implementation="native")
    with pytest.raises(gemmscope.InputError, match=r"is for a model's config\.json"):
        gemmscope.load("bert", implementation="transformers")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(gemmscope.InputError, match=r"olmo2.*gemmscope\[torch\]"):
        load(OLMO)
    with pytest.raises(gemmscope.MachineError, match=r"gemmscope\[torch\]"):
        load(TINY["llama"], implementation="transformers")


def test_a_workload_file_can_choose_the_implementation(load, cli):
    load(TINY["llama"])
    Path("w.yaml").write_text("config: c.json\nimplementation: transformers\nseq_len: 4\nname: mine\nnotes: [Mine.]\n")
    program = gemmscope.load("w.yaml", batch=3)
    assert (program.name, inputs(program), program.notes) == ("mine", {"input_ids": (3, 4)}, ("Mine.",))
    assert cli("record", "c.json", "--set=seq_len=4", "--set=batch=3", "--out=p.json")[0] == 0
    assert gemmscope.load("p.json").calls == program.calls
