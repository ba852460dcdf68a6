"""PEFT under the Trainer and under TRL's SFTTrainer, against their own logs and whole runs."""

import os
import runpy
import signal
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import stepsignal as ss
from frozen_bases import CrashAt, saved_names, trained_names, weights_of
from helpers import ROOT, check_page, timeless
from stepsignal.adapters.torch import TorchControls
from stepsignal.adapters.transformers import TrackerCallback
from transformers_model import arguments

peft = pytest.importorskip("peft")
TOKENS = torch.randint(1, 11, (12, 6), generator=torch.Generator().manual_seed(0)).tolist()
OPTIONS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
OPTIONS.update(num_train_epochs=2, learning_rate=0.05, eval_strategy="epoch")


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def new_base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.2)


def with_own_adapter():
    model = new_base()
    model.add_adapter(lora())
    return model


MODELS = {
    "get_peft_model": lambda: peft.get_peft_model(new_base(), lora()),
    "add_adapter": with_own_adapter,
    "prompt tuning": lambda: peft.get_peft_model(
        new_base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


def new_trainer(kind, folder, crash_at=None, **options):
    tracker = ss.Tracker([*ss.defaults(folder, snapshot=ss.At(4) | ss.AtEnd()), CrashAt(crash_at)])
    given = {"callbacks": [TrackerCallback(tracker)]}
    if kind != "SFTTrainer":
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        given.update(train_dataset=rows, eval_dataset=rows[:2])
        return transformers.Trainer(
            MODELS[kind](), arguments(folder, **OPTIONS, **options), **given
        )
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = tokenizers.models.WordLevel({str(token): token for token in range(11)}, "0")
    given["processing_class"] = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
    )
    rows = [row[: 3 + index % 4] for index, row in enumerate(TOKENS)]  # so that tokens weigh
    data = datasets.Dataset.from_dict({"input_ids": rows})
    plain = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    config = trl.SFTConfig(str(folder), bf16=False, **plain, **OPTIONS)
    given.update(train_dataset=data, eval_dataset=data.select(range(2)), peft_config=lora())
    return trl.SFTTrainer(new_base(), config, **given)


def numbers(folder, phase):
    rows = timeless(ss.read_run(folder / "run.jsonl", phase))
    return [{name: row[name] for name in row if not name.startswith("speed/")} for row in rows]


@pytest.mark.parametrize("kind", [*MODELS, "SFTTrainer"])
def test_the_rows_are_the_trainers_log_and_a_resume_is_exact(kind, tmp_path):
    whole = new_trainer(kind, tmp_path / "whole")
    whole.train()
    log, reports = whole.state.log_history, numbers(tmp_path / "whole", "report")
    losses = [row["loss"] for row in numbers(tmp_path / "whole", "train")]
    assert losses == pytest.approx([entry["loss"] for entry in log if "loss" in entry], abs=1e-4)
    names = ["grad_norm", "learning_rate", "eval_loss"]
    if kind == "SFTTrainer":
        names += ["entropy", "mean_token_accuracy", "num_tokens", "eval_mean_token_accuracy"]
    for name in names:
        ours = name.replace("eval_", "eval/")
        logged = [(entry["step"], entry[name]) for entry in log if name in entry]
        assert [(row["step"], row[ours]) for row in reports if ours in row] == logged != []

    with pytest.raises(InterruptedError):
        new_trainer(kind, tmp_path / "cut", crash_at=5).train()
    resumed = new_trainer(kind, tmp_path / "cut")
    resumed.train()
    assert [entry["step"] for entry in resumed.state.log_history if "loss" in entry] == [5, 6]
    assert weights_of(resumed.model) == weights_of(whole.model)
    for phase in ("train", "report"):
        assert numbers(tmp_path / "cut", phase) == numbers(tmp_path / "whole", phase)
    assert saved_names(tmp_path / "cut/snapshots/6") == trained_names(resumed.model)


def test_the_best_and_the_trained_adapter_are_both_saved_without_the_base(tmp_path):
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "epoch",
        "save_strategy": "epoch",
    }
    trainer = new_trainer("get_peft_model", tmp_path / "best", **best, greater_is_better=False)
    trainer.compute_metrics = lambda seen: {"epoch": trainer.state.epoch}
    trainer.train()
    plain, last = new_trainer("get_peft_model", tmp_path / "plain"), tmp_path / "best/snapshots/6"
    plain.train()
    assert (
        saved_names(last) == saved_names(last, "stepsignal.trained") == trained_names(plain.model)
    )
    model = MODELS["get_peft_model"]()
    ss.load_snapshot(last, TorchControls(model=model))
    assert weights_of(model) == weights_of(trainer.model) != weights_of(plain.model)
    resumed = new_trainer("get_peft_model", tmp_path / "best")
    resumed.train()
    assert weights_of(resumed.model) == weights_of(plain.model)


@pytest.fixture
def _distilgpt2():
    try:
        transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        transformers.utils.cached_file("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.own_process
@pytest.mark.usefixtures("_distilgpt2")
def test_the_examples_in_the_manual(tmp_path):
    check_page("docs/pytorch.md", tmp_path, "transformers", "PEFT", "TRL", lora=24, sft=6)


@pytest.mark.own_process
@pytest.mark.usefixtures("_distilgpt2")
def test_the_example_is_killed_and_resumes_and_its_adapter_loads(tmp_path):
    script = str(ROOT / "examples/lora_distilgpt2.py")
    example = runpy.run_path(script)
    flags, cut = ["--steps", "3", "--batch-size", "1", "--save-every", "1"], tmp_path / "cut"
    with subprocess.Popen([sys.executable, script, cut, *flags, "--kill-at", "3"]) as killed:
        whole = example["train"](example["parse"]([str(tmp_path / "whole"), *flags])).cpu()
    assert killed.returncode == -signal.SIGKILL
    began_at = ss.read_run(cut / "run.jsonl").times[0]
    example["train"](example["parse"]([str(cut), *flags]))

    rows, expected = (ss.read_run(one / "run.jsonl") for one in (cut, tmp_path / "whole"))
    assert (rows.steps.tolist(), rows.times[0]) == ([1, 2, 3], began_at)
    assert rows["loss"].tolist() == pytest.approx(expected["loss"].tolist(), 1e-4)
    assert (cut / "snapshots/3/model.pt").stat().st_size < 2e6
    loaded = example["load_adapter"](cut)
    adapters = [peft.get_peft_model_state_dict(model) for model in (loaded, whole)]
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)
    assert example["complete"](loaded, "On Friday").startswith("On Friday")
