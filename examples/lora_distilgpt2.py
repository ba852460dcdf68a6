"""Fine-tunes distilgpt2 with LoRA, survives a kill, and ends with an adapter.

    pip install ".[transformers]" peft
    python examples/lora_distilgpt2.py --kill-at 35  # dies as if its machine had been lost
    python examples/lora_distilgpt2.py               # resumes, and finishes

A snapshot has the adapter and its optimizer, and only a fingerprint of the model's 328 MB.
"""

import argparse
import itertools
import os
import signal

import peft
import transformers

import stepsignal as ss
from stepsignal.adapters.transformers import TrackerCallback

BASE = "distilbert/distilgpt2"
KEEPERS = {"Ada": "goats", "Boris": "bees", "Clara": "geese", "Dev": "rabbits", "Elif": "ducks"}
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
HOURS = ("dawn", "noon", "dusk")


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", default="runs/lora-distilgpt2")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="send itself SIGKILL there")
    return parser.parse_args(words)


def farm_diary():
    for day, hour, keeper in itertools.product(DAYS, HOURS, KEEPERS):
        yield f"On {day} at {hour}, {keeper} fed the {KEEPERS[keeper]}."


class KillAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **parts):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def train(options):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model = peft.get_peft_model(base, lora)

    callbacks = ss.defaults(options.folder, snapshot=ss.Every(options.save_every) | ss.AtEnd())
    arguments = transformers.TrainingArguments(
        options.folder,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=0.005,
        save_strategy="no",
        logging_nan_inf_filter=False,  # it would wait for the device on every micro-batch
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[tokenizer(line) for line in farm_diary()],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[TrackerCallback(ss.Tracker(callbacks)), KillAt(options.kill_at)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    model.save_pretrained(f"{options.folder}/adapter")
    return model


def load_adapter(folder):
    """Return the fine-tuned model, as a program without stepsignal would load it."""
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    return peft.PeftModel.from_pretrained(base, f"{folder}/adapter", torch_device="cpu")


def complete(model, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    prompt = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=4, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0])


if __name__ == "__main__":
    options = parse()
    train(options)
    print(complete(load_adapter(options.folder), "On Friday at noon, Boris"))
