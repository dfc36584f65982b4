"""What is said of needless work beyond its cause, on stored runs and on variations of them."""

import json

import pytest
import recordings
from synthetic import edited

from gpuflow.advice.advise import advise
from gpuflow.explain import explain_text
from gpuflow.record import schema
from gpuflow.report.finding import first_finding
from gpuflow.report.summary import summary_lines


def stored(name, folder, **changes):
    """`changes` are fields to put into events, by their kind."""
    recordings.unpack(name, folder)
    for path in (folder / "run" / schema.PROCESSES).glob(f"*/{schema.EVENTS}"):
        events = [json.loads(line) for line in path.read_text().splitlines()]
        for event in events:
            for key, value in changes.get(event["event"], {}).items():
                event[key] = event[key] | value if type(value) is dict else value
        path.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    return folder / "run"


def finding(run, cause):
    return next((one for one in advise(run).report.efficiency.findings if one.cause == cause), None)


def summary(run):
    return " ".join(" ".join(line for line, _ in summary_lines(advise(run).report)).split())


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("sft_with_lora", "padding", ['="group_by_length"', "changes the order", "in trl/trainer/sft_trainer.py"]),
        ("sft_on_a_t4", "emulated-precision", ["bf16=False, fp16=True", "overflows"]),
        ("dpo", "repeated-frozen-work", ["precompute_ref_log_probs=True"]),
        ("grpo", "slow-generation", ["use_vllm=True", "tokens a second", "There is no prediction"]),
        ("peft_under_the_trainer", "padding", ["padding=False", '="group_by_length"', "changes the order"]),
        ("diffusers_lora", "repeated-frozen-work", ["vae.encode", "Encoder and CLIPTextModel"]),
        ("whisper", "needless-recompute", ["activation_checkpointing=False"]),
        ("sentences_one_by_one", "unbatched-inference", ["batch_size=32"]),
        ("generate_for_each_prompt", "unbatched-inference", ["32 prompts", 'padding_side="left"']),
        ("pipeline_without_a_batch_size", "unbatched-inference", ["batch_size=32"]),
        ("ppo_with_one_environment", "slow-generation", ["n_envs=8", "Divide n_steps by 8"]),
        ("accumulates_without_no_sync", "gradient-sync", ["4 of them", "no_sync()"]),
        ("learning_rate_is_a_float", "recompilation", ["['lr']", "lr=torch.tensor"]),
        ("compiled_model_branches", "graph-breaks", ["x.isnan().any()", "torch.where"]),
    ],
)
def test_the_summary_leads_with_the_waste_and_its_change(name, cause, words, tmp_path):
    text = summary(run := stored(name, tmp_path))
    assert first_finding(advise(run).report).cause == cause
    assert [one for one in words if one not in text] == []
    assert "Worth a try" not in text


def test_the_share_of_padding_is_within_a_point(tmp_path):
    efficiency = advise(stored("padded_to_the_model_limit", tmp_path)).report.efficiency
    really = 1 - sum(12 + index * 7 % 30 for index in range(520)) / 520 / 512
    assert efficiency.padding_share == pytest.approx(really, abs=0.01)
    assert efficiency.mfu_on_real_tokens == pytest.approx(efficiency.mfu * (1 - really), rel=0.05)


@pytest.mark.parametrize(("filler", "known"), [(0, True), (77, False), (schema.NOT_FILLED, False)])
def test_without_a_mask_only_the_models_own_pad_token_counts(filler, known, tmp_path):
    with edited(run := stored("padded_to_the_model_limit", tmp_path), schema.LENGTHS) as lengths:
        lengths["filler"] = filler
    found = finding(run, "padding")
    assert (advise(run).report.efficiency.padding_share is not None, found is not None) == (known, known)
    assert not known or "Check that the model ignores padding" in found.notes[0]


@pytest.mark.parametrize(
    ("model", "packs"),
    [
        ({"attention": "flash_attention_2"}, True),
        ({"attention": "sdpa"}, False),
        ({"attention": "flash_attention_2", "recurs_or_convolves": True}, False),
    ],
)
def test_texts_share_a_row_only_where_attention_keeps_them_apart(model, packs, tmp_path):
    found = finding(stored("sft_with_lora", tmp_path, model=model), "padding")
    assert (found.paste == "padding_free=True", "packing" in " ".join(found.fixes)) == (packs, packs)


def test_a_model_of_images_keeps_the_width_of_its_captions(tmp_path):
    run = stored("padded_to_the_model_limit", tmp_path, model={"takes_pictures": True})
    assert finding(run, "padding") is None


def test_a_model_that_needs_its_width_keeps_it_and_an_unknown_one_is_checked(tmp_path):
    needs, unknown, ignores = (
        finding(stored("padded_to_the_model_limit", tmp_path / str(value), model={"ignores_width": value}), "padding")
        for value in (False, None, True)
    )
    assert (needs, len(unknown.notes), ignores.notes) == (None, 1, [])


def test_autocast_goes_round_a_frozen_model_too(tmp_path):
    found = finding(stored("frozen_encoder_normalises_in_training_mode", tmp_path), "full-precision")
    assert ["encoder(" in frame.source for frame in found.edits[0].at] == [True, False]


def test_a_frozen_model_whose_results_depend_on_the_batch_is_told_that_first(tmp_path):
    found = finding(stored("frozen_encoder_normalises_in_training_mode", tmp_path), "repeated-frozen-work")
    assert found.fixes[0].startswith("Its batch normalisation is in training mode")


def test_a_text_that_grows_is_no_leak_and_gets_no_gain_from_batching(tmp_path):
    report = advise(stored("samples_without_a_cache", tmp_path)).report
    assert (report.memory.findings, report.findings[0].predicted_speedup) == ([], None)


def test_checkpointing_is_turned_off_only_as_far_as_memory_allows(tmp_path):
    analysis = advise(stored("whisper", tmp_path / "whole"))
    facts = next(one.facts for one in analysis.efficiency_diagnoses if one.cause == "needless-recompute")
    pastes = []
    for part in (1.1, 0.6, 0.4):
        card = {"memory": int((facts.peak + part * facts.activations) / 0.7)}
        found = finding(stored("whisper", tmp_path / str(part), binding=card), "needless-recompute")
        pastes.append(found and found.paste)
    assert pastes == ["activation_checkpointing=False", 'activation_checkpointing_kwargs={"every_n_layers": 2}', None]


@pytest.mark.parametrize("values", [{"num_train_epochs": 1}, {"sync_ref_model": True}])
def test_a_reference_is_not_stored_for_one_epoch_or_if_it_follows_the_model(values, tmp_path):
    assert finding(stored("dpo", tmp_path, origin={"values": values}), "repeated-frozen-work") is None


def test_float16_is_advised_with_weights_that_its_scaler_takes(tmp_path):
    assert "float32" not in summary(stored("sft_on_a_t4", tmp_path / "full"))
    assert "First load the weights" in summary(
        stored("sft_on_a_t4", tmp_path / "half", model={"trained_dtype": "bfloat16"})
    )


@pytest.mark.parametrize("name", ["grpo", "ppo_with_one_environment"])
def test_generation_is_a_stage_and_no_evaluation(name, tmp_path):
    report = advise(stored(name, tmp_path)).report
    stages = {stage.name: stage for stage in report.stages}
    assert list(stages) == ["start-up", "training", "generation", "after the last step"]
    assert sum(stage.share for stage in report.stages) == pytest.approx(1)
    assert stages["generation"].seconds > 2 * stages["training"].seconds
    assert (stages["generation"].verdict, stages["generation"].finding.cause) == ("host-bound", "slow-generation")
    assert "less often" not in " ".join(fix for one in report.findings for fix in one.fixes)


@pytest.mark.parametrize("name", ["sft_with_lora", "dpo", "peft_under_the_trainer", "diffusers_lora", "whisper"])
def test_real_models_have_an_mfu(name, tmp_path):
    assert 0.25 < advise(stored(name, tmp_path)).report.efficiency.mfu < 0.85


@pytest.mark.parametrize(
    ("line", "request_size", "cause"),
    [
        ("in ForCausalLMLoss\n    logits = logits.float()", "6.84 GiB", "large-logits"),
        ("in forward\n    logits = self.lm_head(hidden_states)", "3.00 GiB", "large-logits"),
        ("in forward\n    logits = self.lm_head(hidden_states)", "20.00 MiB", "capacity"),
        (
            "in evaluation_loop\n    all_preds.add(logits)\n  return torch.cat(torch_pad_and_concatenate",
            "3.07 GiB",
            "large-logits",
        ),
        ("in attention\n    attn_logits = q @ k.mT", "6.84 GiB", "single-huge-allocation"),
    ],
)
def test_explain_knows_logits_by_the_traceback(line, request_size, cause):
    error = (
        f'  File "model.py", line 63, {line}\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate '
        f"{request_size}. GPU 0 has a total capacity of 8.00 GiB of which 10.00 MiB is free. Of the allocated memory "
        "7.50 GiB is allocated by PyTorch, and 20.00 MiB is reserved by PyTorch but unallocated."
    )
    assert explain_text(error).cause == cause
