"""How close the check against the CPU comes to an alarm on a device that is right. Exits non-zero on any alarm.

python benchmarks/false_alarms.py --backend cpu --precisions bf16
PJRT_DEVICE=CPU python benchmarks/false_alarms.py --backend xla
"""

import argparse
import csv
import sys
from pathlib import Path

import torch
import transformers

import anychip
from anychip.checks.objective import Objective
from anychip.checks.verification.comparison import compare
from anychip.checks.verification.fallback_losses import FALLBACK_LOSSES
from anychip.runtime.runtime import engine_of

ROWS = 4
TICKETS = Path(__file__).parents[1] / "examples" / "data" / "tickets-train.csv"
SMALL = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 256}
#: A name on the Hub is pretrained. A model type with settings has random weights.
MODELS = [
    ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", None),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification", None),
    ("FacebookAI/roberta-base", "SequenceClassification", None),
    ("sentence-transformers/all-mpnet-base-v2", "SequenceClassification", None),
    ("distilbert/distilgpt2", "CausalLM", None),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", None),
    ("google-t5/t5-small", "Seq2SeqLM", None),
    ("facebook/dinov2-small", "ImageClassification", None),
    ("microsoft/resnet-50", "ImageClassification", None),
    ("mixtral", "CausalLM", {**SMALL, "num_key_value_heads": 2, "num_local_experts": 4}),
    ("qwen3", "CausalLM", {**SMALL, "num_key_value_heads": 2, "head_dim": 32}),
    ("gpt_neox", "CausalLM", SMALL),
    ("albert", "SequenceClassification", SMALL),
    ("bart", "Seq2SeqLM", {"d_model": 128, "encoder_layers": 2, "decoder_layers": 2}),
]


def build(name, head, settings):
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{head}")
    if settings is None:
        return auto.from_pretrained(name, dtype=torch.float32)
    return auto.from_config(transformers.AutoConfig.for_model(name, vocab_size=30522, **settings))


def first_batch(name, head):
    classes = torch.arange(ROWS) % 2
    if head == "ImageClassification":  # Blurred noise, which is nearer to a photograph than noise is.
        pixels = torch.nn.functional.interpolate(torch.randn(ROWS, 3, 12, 12), size=112, mode="bicubic")
        return {"pixel_values": pixels, "labels": classes}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name if "/" in name else MODELS[0][0])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with TICKETS.open(encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][:ROWS]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))
    tokens = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return {**batch, "labels": classes if head == "SequenceClassification" else tokens}


def check(runtime, model, batch):
    placed = engine_of(runtime).place_model(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    with placed.running():
        return compare(Objective(placed=placed, optimizer=optimizer), batch, FALLBACK_LOSSES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--only", default="", help="only the models with this in their name")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("Each figure is the error that came closest to a warning, and its share of the limit for one.")
    alarms = 0
    for name, head, settings in (entry for entry in MODELS if options.only in entry[0]):
        for precision in options.precisions:
            runtime = anychip.Runtime(options.backend, precision=precision, verify=True)
            finding = check(runtime, build(name, head, settings), first_batch(name, head))
            figures = [f"{topic} {error:.1e} ({error / limit:.2f})" for topic, (error, limit) in finding.errors.items()]
            print(f"{name.rpartition('/')[2][:24]:25}{precision:6}{finding.status:10}{'  '.join(figures)}", flush=True)
            if finding.status != "passed":
                alarms += 1
                print(f"    {finding.text}")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
