import pytest
import torch
import transformers

import stepsignal as ss
from page_recipes import ScoredRun, run_recipe
from stepsignal.adapters.transformers import TrackerCallback
from transformers_model import arguments

TOKENS = torch.arange(6)


def new_base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def logits(model):
    return model(TOKENS[None]).logits.detach().numpy()


def train_and_export(new_model, is_new):
    model = new_model()
    run = ScoredRun(lambda: logits(model))
    transformers.Trainer(
        model,
        arguments("out", max_steps=3, learning_rate=0.05),
        train_dataset=[{"input_ids": TOKENS, "labels": TOKENS}] * 3,
        callbacks=[TrackerCallback(ss.Tracker(run.callbacks))],
    ).train()
    run_recipe("pytorch", "PEFT", folder=run.folder, model=new_model() if is_new else model)
    return run


@pytest.mark.parametrize("is_new", [False, True], ids=["trained model", "new model"])
def test_the_recipe_exports_the_best_model(is_new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train_and_export(new_base, is_new)
    run.check_is_best(logits(transformers.AutoModelForCausalLM.from_pretrained("exported")))


@pytest.mark.parametrize("is_new", [False, True], ids=["trained model", "new model"])
def test_the_recipe_exports_the_best_adapter(is_new, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)

    def new_model():
        return peft.get_peft_model(new_base(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))

    run = train_and_export(new_model, is_new)
    run.check_is_best(logits(peft.PeftModel.from_pretrained(new_base(), "exported")))
