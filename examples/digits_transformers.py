"""A small vision transformer on handwritten digits, under Hugging Face's Trainer."""

import transformers

import shared
import stepsignal as ss
from stepsignal.adapters.transformers import TrackerCallback

FOLDER = "runs/digits-transformers"

transformers.set_seed(0)
train, validation = (
    [{"pixel_values": image.reshape(1, 8, 8), "labels": int(label)} for image, label in zip(*data)]
    for data in shared.load_data()
)
config = transformers.ViTConfig(
    image_size=8,
    patch_size=4,
    num_channels=1,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_labels=10,
)
arguments = transformers.TrainingArguments(
    FOLDER,
    num_train_epochs=shared.EPOCHS,
    per_device_train_batch_size=shared.BATCH_SIZE,
    per_device_eval_batch_size=512,
    learning_rate=0.005,
    eval_strategy="epoch",
    save_strategy="no",
    logging_nan_inf_filter=False,  # it would wait for the device on every micro-batch
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    transformers.ViTForImageClassification(config),
    arguments,
    train_dataset=train,
    eval_dataset=validation,
    compute_metrics=lambda seen: {"accuracy": (seen[0].argmax(axis=1) == seen[1]).mean()},
    callbacks=[TrackerCallback(ss.Tracker(ss.defaults(FOLDER)))],
)
trainer.remove_callback(transformers.PrinterCallback)
trainer.train()

shared.summarize(FOLDER)
