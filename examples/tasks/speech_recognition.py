"""Fine-tunes Whisper. Beeps stand in for speech, and their pitches for its words. A script for the stock Trainer:

anychip run examples/tasks/speech_recognition.py [MODEL]
"""

import sys
from itertools import product

import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, Seq2SeqTrainer, Seq2SeqTrainingArguments

MODEL = sys.argv[1] if len(sys.argv) > 1 else "openai/whisper-tiny"
RATE = 16_000
HERTZ = {"low": 200, "middle": 800, "high": 3000}

processor = AutoProcessor.from_pretrained(MODEL, language="en", task="transcribe")


def recording(words):
    seconds = np.arange(RATE // 2) / RATE
    beeps = [np.sin(2 * np.pi * HERTZ[word] * seconds) * np.hanning(len(seconds)) for word in words]
    return {"audio": np.concatenate(beeps), "text": " ".join(words)}


def collate(rows):
    audio = processor.feature_extractor([row["audio"] for row in rows], sampling_rate=RATE, return_tensors="pt")
    text = processor.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    return {"input_features": audio.input_features, "labels": labels[:, 1:]}  # The model adds the first token itself.


trainer = Seq2SeqTrainer(
    model=AutoModelForSpeechSeq2Seq.from_pretrained(MODEL),
    args=Seq2SeqTrainingArguments(
        "runs/speech-recognition",
        learning_rate=1e-4,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        eval_strategy="epoch",
        eval_on_start=True,
        remove_unused_columns=False,
    ),
    train_dataset=[recording(words) for length in (1, 2) for words in product(HERTZ, repeat=length)],
    eval_dataset=[recording(["low", "high", "middle"]), recording(["high", "high", "low"])],
    data_collator=collate,
    processing_class=processor,
)
trainer.train()
trainer.save_model()
